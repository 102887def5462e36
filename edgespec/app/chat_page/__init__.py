"""The routes under /page/, which only the chat page uses. They change with it, and are no public API.

    GET  info                  the model's name, whether the page may draft, and the size to shrink a photo to
    POST replies/ID            starts a reply unless it is running already, and streams its events (kept_reply.py)
    POST replies/ID/stop       stops it
    POST replies/ID/hints      takes what the page's own draft model has drafted for it (page_hints.py)
    POST markdown              renders a reply's text (markdown.py)
    POST shrink                shrinks a photo that the browser cannot read
    GET  draft-model           prepares the draft model for the page, and describes it (draft_model.py)
    GET  draft-model/ID        its weights, in ranges

The page asks for prefill through /v1/chat/completions, as any client can.
"""

import base64
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from edgespec.app.chat_page.draft_model import PageDraftModel
from edgespec.app.chat_page.following import FollowRequest, ReplyFollowing, read_follow_request
from edgespec.app.chat_page.kept_reply import KeptReplies, KeptReply
from edgespec.app.chat_page.markdown import render_markdown
from edgespec.app.chat_page.page_hints import read_drafted
from edgespec.app.delivery import Delivery
from edgespec.app.exchange import Json
from edgespec.app.gateway import Gateway
from edgespec.app.request_log import log_fields
from edgespec.core.content import read_base64_image
from edgespec.core.prompt import no_images_error


def make_routes(gateway: Gateway, draft_model: PageDraftModel) -> list[Route]:
    page = _PageRoutes(gateway, draft_model)
    return [
        Route("/page/info", page.info),
        Route("/page/replies/{id}", page.follow, methods=["POST"]),
        Route("/page/replies/{id}/stop", page.stop, methods=["POST"]),
        Route("/page/replies/{id}/hints", page.hints, methods=["POST"]),
        Route("/page/markdown", page.markdown, methods=["POST"]),
        Route("/page/shrink", page.shrink, methods=["POST"]),
        Route("/page/draft-model", page.describe_draft_model),
        Route("/page/draft-model/{id}", page.draft_model_weights),
    ]


class _Download(FileResponse):
    """It counts as an open request until it has been sent."""

    def __init__(self, path: Path, held: ExitStack) -> None:
        super().__init__(path, media_type="application/octet-stream")
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held:
            await super().__call__(scope, receive, send)


def _shrink_photo(max_pixels: int, body: Json) -> Json:
    if not max_pixels:
        raise no_images_error()
    from edgespec.images.photos import shrink  # Pillow is an optional extra.

    shrunk = shrink(read_base64_image(body.get("url")).data, max_pixels)
    return {"url": "data:image/jpeg;base64," + base64.b64encode(shrunk).decode()}


def _log_token_counts(request: Request, reply: KeptReply) -> None:
    if reply.opened:
        log_fields(request.scope).update(prompt_tokens=reply.totals.prompt_tokens, tokens=len(reply.totals.tokens))


class _PageRoutes:
    """The routes that the page calls many times for one reply are left out of the log, unless they fail."""

    def __init__(self, gateway: Gateway, draft_model: PageDraftModel) -> None:
        self._gateway = gateway
        self._draft_model = draft_model
        self._replies = KeptReplies()

    async def info(self, request: Request) -> Response:
        self._gateway.identify(request, "/page/info")
        return JSONResponse(
            {
                "model": self._gateway.model_name,
                "has_draft_model": bool(self._draft_model.name),
                "server_drafts": self._draft_model.runs_on_server,
                "image_pixels": self._gateway.image_pixels,
            }
        )

    async def follow(self, request: Request) -> Response:
        gateway = self._gateway
        with ExitStack() as held:
            user = gateway.open_request(request, "/page/replies", held)
            wanted = await gateway.parse_body(request, user, read_follow_request, lane="replies")
            check = partial(gateway.check_may_go_on, request)
            reply = self._find_or_start(user, request.path_params["id"], wanted, check)
            held.callback(_log_token_counts, request, reply)
            following = ReplyFollowing(reply, wanted)
            return Delivery(following, [], check, held.pop_all())

    async def stop(self, request: Request) -> Response:
        user = self._gateway.identify(request, "/page/replies/stop")
        reply_id = request.path_params["id"]
        reply = self._replies.find(user, reply_id)
        if not reply:
            # This may have overtaken the request that starts the reply, which then finds it stopped.
            reply = KeptReply()
            self._replies.add(user, reply_id, reply)
        reply.stop()
        return JSONResponse({})

    async def hints(self, request: Request) -> Response:
        with ExitStack() as held:
            user = self._gateway.open_request(request, "", held)
            messages = await self._gateway.parse_body(request, user, read_drafted, lane="hints")
        if reply := self._replies.find(user, request.path_params["id"]):
            reply.hints.add(messages)
        return JSONResponse({})

    async def markdown(self, request: Request) -> Response:
        with ExitStack() as held:
            user = self._gateway.open_request(request, "", held)
            return JSONResponse(await self._gateway.parse_body(request, user, render_markdown, lane="markdown"))

    async def shrink(self, request: Request) -> Response:
        with ExitStack() as held:
            user = self._gateway.open_request(request, "/page/shrink", held)
            shrink = partial(_shrink_photo, self._gateway.image_pixels)
            return JSONResponse(await self._gateway.parse_body(request, user, shrink, lane="shrink"))

    async def describe_draft_model(self, request: Request) -> Response:
        with ExitStack() as held:
            self._gateway.open_request(request, "/page/draft-model", held)
            packed = await self._draft_model.prepare()
        return JSONResponse({"id": packed.parent.name, "bytes": packed.stat().st_size})

    async def draft_model_weights(self, request: Request) -> Response:
        with ExitStack() as held:
            self._gateway.open_request(request, "", held)
            packed = await self._draft_model.prepare()
            if request.path_params["id"] != packed.parent.name:
                raise HTTPException(404, "the server has another draft model now; switch drafting off and on again")
            return _Download(packed, held.pop_all())

    def _find_or_start(self, user: str, reply_id: str, wanted: FollowRequest, check: Callable[[], None]) -> KeptReply:
        reply = self._replies.find(user, reply_id)
        if reply and wanted.run in ("", reply.run):
            return reply
        if reply or not wanted.request:
            raise HTTPException(404, "the server no longer has this reply; ask it to continue the text so far")
        with ExitStack() as held:
            reply = KeptReply()
            (engine_reply,) = self._gateway.start_replies([wanted.request], user, held, reply)
            reply.start(engine_reply, check, held.pop_all())
        self._replies.add(user, reply_id, reply)
        return reply
