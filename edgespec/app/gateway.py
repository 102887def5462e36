"""Does for every API what is the same in all of them: identifies the user, applies the limits, and runs the replies."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from edgespec.app.auth import authenticate
from edgespec.app.body_parser import BodyParser
from edgespec.app.delivery import Delivery
from edgespec.app.exchange import Exchange, Json, Parser
from edgespec.app.limits import Limits
from edgespec.app.request_log import log_fields
from edgespec.core.engine import Engine, EngineReply, Follower
from edgespec.core.errors import EdgespecError, UsageError
from edgespec.core.messages import MAX_LORA_NAME_BYTES, Open
from edgespec.core.prompt import image_digests, no_images_error
from edgespec.credentials.folder import Credentials

_Parsed = TypeVar("_Parsed")


class Gateway:
    """Makes the routes of the APIs. With `credentials`, each of them needs a token."""

    def __init__(self, engine: Engine, credentials: Credentials | None) -> None:
        # While this is set, requests for new replies are refused.
        self.draining = False
        # Once this is set, the replies that are still running end with an error.
        self.stopped = False
        # The requests that are being read, parsed or answered.
        self.open_requests = 0
        self._engine = engine
        self._credentials = credentials
        self._limits = Limits(takes_images=self._may_take_images)
        self._parsers: defaultdict[tuple[str, str], BodyParser] = defaultdict(BodyParser)

    @property
    def image_pixels(self) -> int:
        """The size to shrink an image to, or 0 if the model is not known to take images."""
        return self._engine.target.image_pixels if self._engine.target else 0

    @property
    def _may_take_images(self) -> bool:
        """A device that started offline may yet find a daemon whose model does."""
        return not self._engine.target or bool(self.image_pixels)

    @property
    def model_name(self) -> str:
        """A device that started offline does not know its daemon's model."""
        return self._engine.target.name if self._engine.target else "offline"

    @property
    def loras(self) -> tuple[str, ...]:
        """The names of the LoRA adapters, which clients see as further models."""
        return self._engine.target.loras if self._engine.target else ()

    @property
    def model_fingerprint(self) -> bytes:
        return self._engine.target.fingerprint if self._engine.target else b""

    @property
    def context(self) -> int | None:
        """The most tokens in a prompt and its reply together, if that is known."""
        return self._engine.target.context if self._engine.target else None

    def find_lora(self, model: str) -> str:
        return self._engine.target.find_lora(model) if self._engine.target else ""

    async def is_healthy(self) -> bool:
        return not self.draining and await self._engine.is_healthy()

    def reply_route(self, path: str, parse: Parser) -> Route:
        """Returns a POST route that generates replies."""

        def parse_with_model(body: Json) -> tuple[Exchange, str]:
            model = body.get("model")
            may_be_lora = isinstance(model, str) and model.isascii() and len(model) <= MAX_LORA_NAME_BYTES
            return parse(body), str(model) if may_be_lora else ""

        async def endpoint(request: Request) -> Response:
            with ExitStack() as held:
                user = self.open_request(request, path, held)
                exchange, model = await self.parse_body(request, user, parse_with_model)
                # The daemon gets the name too, since it may have adapters that this process has yet to hear of.
                requests = [each.copy_unchecked(lora=self.find_lora(model), model=model) for each in exchange.requests]
                replies = self.start_replies(requests, user, held)
                # The delivery releases all that is held, however it ends.
                return Delivery(exchange, replies, partial(self.check_may_go_on, request), held.pop_all())

        return Route(path, endpoint, methods=["POST"])

    def count_route(self, path: str, parse: Callable[[Json], Open], describe: Callable[[int], Json]) -> Route:
        """Returns a POST route that answers with `describe` of the number of tokens in the request's prompt.

        Only the daemon can render and tokenize a prompt. So this starts a reply, and cancels it once it is admitted.
        """

        async def endpoint(request: Request) -> Response:
            with ExitStack() as held:
                user = self.open_request(request, path, held)
                counted = await self.parse_body(request, user, parse)
                (reply,) = self.start_replies([counted], user, held)
                return JSONResponse(describe(await _count_prompt_tokens(reply)))

        return Route(path, endpoint, methods=["POST"])

    def info_route(self, path: str, describe: Callable[..., Json], method: str = "GET") -> Route:
        """Returns a route that answers with what `describe` returns, or raises. It ignores the request's body.

        `describe` gets the parameters of `path` as keyword arguments.
        """

        async def endpoint(request: Request) -> Response:
            self.identify(request, path)
            return JSONResponse(describe(**request.path_params))

        return Route(path, endpoint, methods=[method])

    def identify(self, request: Request, path: str) -> str:
        """Returns the user's name. The request is logged under `path`, or if that is empty, only if it fails."""
        fields = log_fields(request.scope)
        fields["route"] = path
        user = authenticate(request, self._credentials)
        fields["user"] = user
        return user

    def open_request(self, request: Request, path: str, held: ExitStack) -> str:
        """Returns the user's name. The request counts as open until `held` is closed."""
        user = self.identify(request, path)
        if self.draining:
            raise _stopping_error()
        held.enter_context(self._limits.requests.reserve(user, 1))
        self.open_requests += 1
        held.callback(self._count_closed)
        return user

    async def parse_body(
        self, request: Request, user: str, parse: Callable[[Json], _Parsed], lane: str = ""
    ) -> _Parsed:
        """A user's bodies in one `lane` never wait for those in another."""
        async with self._limits.read_body(request, user) as body:
            return await self._parsers[user, lane].parse(body, parse)

    def start_replies(
        self, requests: Sequence[Open], user: str, held: ExitStack, follower: Follower | None = None
    ) -> list[EngineReply]:
        """The replies are cancelled when `held` is closed."""
        if not self._may_take_images and any(image_digests(request.prompt) for request in requests):
            raise no_images_error()
        # A prefill-only request must not take a reply's place. The daemon keeps only one for each user.
        if places := sum(not request.prefill_only for request in requests):
            held.enter_context(self._limits.replies.reserve(user, places))
        replies = []
        for request in requests:
            reply = self._engine.start_reply(request, user, follower)
            held.callback(reply.cancel)
            replies.append(reply)
        return replies

    def check_may_go_on(self, request: Request) -> None:
        if self.stopped:
            raise _stopping_error()
        authenticate(request, self._credentials)

    def _count_closed(self) -> None:
        self.open_requests -= 1


def refuse_embeddings() -> Json:
    raise HTTPException(
        404, "edgespec only generates text, and has no embeddings; get those from another server, such as llama-server"
    )


async def _count_prompt_tokens(reply: EngineReply) -> int:
    """A client counts in order to learn how much to cut, so a prompt that is too long for the context is no error."""
    try:
        await reply.wait_until_admitted()
    except UsageError as error:
        if not error.prompt_tokens:
            raise
        return error.prompt_tokens
    return reply.totals.prompt_tokens


def _stopping_error() -> EdgespecError:
    return EdgespecError("the server is stopping; send the request again in a moment")
