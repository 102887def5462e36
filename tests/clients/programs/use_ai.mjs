// Runs the tasks of tasks.py with Vercel's AI SDK. The address is in OPENAI_BASE_URL, or in the second argument.
import { createAnthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [route, url] = process.argv.slice(2);
const model = {
  responses: openai("any"),
  chat: openai.chat("any"),
  anthropic: createAnthropic({ baseURL: `${url}/v1` })("any"),
}[route];
const prompt = "What is the capital of France?";

async function plain() {
  const { text, usage } = await generateText({ model, prompt });
  return [text, usage.inputTokens];
}

async function streamed() {
  const pieces = [];
  for await (const part of streamText({ model, prompt }).fullStream) {
    if (part.type === "error") throw part.error;
    if (part.type === "text-delta") pieces.push(part.text);
  }
  return pieces;
}

async function toolLoop() {
  const cities = [];
  const weather = tool({
    description: "Returns the weather in a city.",
    inputSchema: z.object({ city: z.enum(["Bern", "Oslo"]) }),
    execute: async ({ city }) => {
      cities.push(city);
      return `It is raining in ${city}.`;
    },
  });
  const { text } = await generateText({
    model,
    prompt: "What is the weather in Bern?",
    tools: { weather },
    stopWhen: stepCountIs(2),
    prepareStep: () => ({ toolChoice: cities.length ? "none" : { type: "tool", toolName: "weather" } }),
  });
  return { answer: text, cities };
}

async function structured() {
  const schema = z.object({ name: z.enum(["Paris", "Lyon"]), is_capital: z.boolean() });
  return (await generateText({ model, prompt, output: Output.object({ schema }) })).output;
}

async function tooLong() {
  try {
    await generateText({ model, prompt: "word ".repeat(5000) });
  } catch (error) {
    return { classes: [error.name], message: error.message };
  }
}

const results = {};
for (const [name, task] of Object.entries({ plain, streamed, tool_loop: toolLoop, structured, too_long: tooLong })) {
  results[name] = await task().then(
    (value) => ({ value }),
    (error) => ({ failure: error.stack }),
  );
}
console.log(JSON.stringify(results));
