// Shrinks the photos that a user attaches, and uploads each only once.
//
// A request names a photo by its digest. Only if the server may lack it is its data put in that place.

import { requestJson } from "./api.js";

/**
 * @import { Photo } from "./store.js"
 * @typedef {{type: "text", text: string} | {type: "image_url", image_url: {url: string}}} Part
 * @typedef {{role: string, content: string | Part[]}} Turn
 */

const QUALITY = 0.9;
const MAX_BYTES = 64 << 20;
const CONVERTING_MS = 120_000;

/** The size to shrink a photo to. It is 0 unless the server has said that its model takes images. */
export const photoLimit = { pixels: 0 };
/**
 * The data URL of each photo that has been named, by that name.
 * @type {Map<string, string>}
 */
const dataByName = new Map();
/**
 * The names of those that the server is thought to lack.
 * @type {Set<string>}
 */
const lacking = new Set();

/** @param {File} file */
export function isPhoto(file) {
  return (file.type.startsWith("image/") && file.type !== "image/svg+xml") || /\.hei[cf]$/i.test(file.name);
}

/**
 * Returns the photo upright, shrunk, and with none of its metadata. Throws an Error with words for the user.
 * @param {File} file
 * @returns {Promise<Photo>}
 */
export async function readPhoto(file) {
  if (!photoLimit.pixels) throw new Error(`${file.name} is a picture, and this model takes only text.`);
  if (file.size > MAX_BYTES) throw new Error(`${file.name} is over 64 MB. Attach a smaller copy.`);
  let url;
  try {
    const bitmap = await createImageBitmap(file).catch(() => null);
    url = bitmap ? shrink(bitmap) : await shrinkOnServer(file);
  } catch (error) {
    throw new Error(`${file.name} cannot be attached: ${/** @type {Error} */ (error).message}.`);
  }
  const photo = { name: file.name, url, digest: await digestOf(url) };
  lacking.add(nameOf(photo));
  return photo;
}

/**
 * @param {Photo} photo
 * @returns {Part}
 */
export function photoPart(photo) {
  dataByName.set(nameOf(photo), photo.url);
  return { type: "image_url", image_url: { url: nameOf(photo) } };
}

/**
 * Returns the turns with the data of the photos that the server lacks, which it is from now on thought to have.
 * @param {Turn[]} turns
 */
export function withUploads(turns) {
  const uploading = structuredClone(turns);
  for (const image of imagesIn(uploading)) {
    if (lacking.delete(image.url)) image.url = dataByName.get(image.url) ?? image.url;
  }
  return uploading;
}

/** @param {Turn[]} turns */
export function needsUploads(turns) {
  return imagesIn(turns).some(({ url }) => lacking.has(url));
}

/** @param {Turn[]} turns The server has said that it lacks one of their photos. */
export function uploadAgain(turns) {
  for (const { url } of imagesIn(turns)) lacking.add(url);
}

/** @param {Turn[]} turns */
function imagesIn(turns) {
  const parts = turns.flatMap(({ content }) => (typeof content === "string" ? [] : content));
  return parts.flatMap((part) => (part.type === "image_url" ? [part.image_url] : []));
}

/** @param {Photo} photo */
function nameOf(photo) {
  return photo.digest ? `sha256:${photo.digest}` : photo.url;
}

/** @param {ImageBitmap} bitmap */
function shrink(bitmap) {
  const scale = Math.min(1, Math.sqrt(photoLimit.pixels / (bitmap.width * bitmap.height)));
  const canvas = document.createElement("canvas");
  canvas.width = Math.max(1, Math.floor(bitmap.width * scale));
  canvas.height = Math.max(1, Math.floor(bitmap.height * scale));
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  bitmap.close();
  return canvas.toDataURL("image/jpeg", QUALITY);
}

/**
 * Only Safari can read a HEIC file.
 * @param {File} file
 * @returns {Promise<string>}
 */
async function shrinkOnServer(file) {
  const reader = new FileReader();
  await new Promise((resolve) => {
    reader.onloadend = resolve;
    reader.readAsDataURL(file);
  });
  return (await requestJson("page/shrink", { url: reader.result }, AbortSignal.timeout(CONVERTING_MS))).url;
}

/**
 * A page that is served without TLS cannot compute one, and so uploads the photo with every request.
 * @param {string} url
 */
async function digestOf(url) {
  if (!crypto.subtle) return "";
  const bytes = Uint8Array.from(atob(url.slice(url.indexOf(",") + 1)), (character) => character.charCodeAt(0));
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
  return [...digest].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}
