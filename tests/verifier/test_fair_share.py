"""A device that opens many replies takes nothing from one that opens few."""

import random
from collections import defaultdict

import pytest

from edgespec.core.cost import CostCurve
from edgespec.core.messages import Commit
from edgespec.schedulers.baselines import Fixed
from tests.fakes import Hashing, World, plain, request

CURVE = CostCurve({1: 0.03, 512: 0.03})


class Server:
    """A verifier that is stepped by hand, once a second. Replies are numbered in the order of their opening."""

    def __init__(self, cache_tokens=4096, sequences=64):
        decoder = Hashing(cache_tokens=cache_tokens, sequences=sequences)
        self.world = World(decoder, curve=CURVE, context=min(512, cache_tokens), policy=Fixed())
        self.verifier = self.world.verifier
        self.now = 0
        self.requests = []
        self.tokens = defaultdict(list)
        self.commit_times = defaultdict(list)
        self.places = {}

    def open(self, device, prompt, max_tokens, **settings):
        number = len(self.requests)
        settings = {"device": device, "credential": device.encode()} | settings
        self.requests.append(request(number, prompt, max_tokens, **settings))
        self.verifier.receive(number, self.requests[-1], self.now)
        return number

    def step(self, count=1):
        """Returns the replies that got a token from the last step."""
        for _ in range(count):
            batch = self.verifier.begin(self.now)
            self.places |= {number: update.place for number, update in self.verifier.queue_updates(self.now)}
            messages = self.verifier.finish(self.world.run(batch), self.now + 0.5) if batch else []
            commits = {number: message for number, message in messages if isinstance(message, Commit)}
            for number, commit in commits.items():
                self.tokens[number] += commit.tokens
                self.commit_times[number].append(self.now)
            self.now += 1
        return set(commits)

    def finish(self):
        """Runs every reply to its end, checks its text, and returns the order in which they began."""
        self.step()
        while self.verifier.counts.running:
            self.step()
        for number, asked in enumerate(self.requests):
            assert self.tokens[number] == plain(Hashing(), asked)
        return list(self.commit_times)

    def never_paused(self, number):
        times = self.commit_times[number]
        return times[-1] - times[0] == len(times) - 1


def test_a_short_prompt_passes_another_devices_replies_that_do_not_fit():
    server = Server(cache_tokens=900)
    for _ in range(16):
        server.open("ann", [1, 2, 3, 4] * 75, 20)
    server.step(5)
    first = server.open("bob", [5] * 5, 5)
    assert first in server.step()
    # Bob comes to hold more replies than Ann, whose next one still does not fit.
    others = {server.open("bob", [token] * 5, 5) for token in (6, 7, 8)}
    assert others <= server.step()
    server.finish()


def test_a_device_with_nothing_running_takes_one_of_64_full_places():
    server = Server()
    for device in ("ann", "bob", "cat", "dan"):
        for _ in range(16):
            server.open(device, [1, 2], 12)
    assert len(server.step(2)) == 64
    eve = server.open("eve", [3], 3)
    assert server.step() == {*range(63), eve}
    server.finish()
    assert server.verifier.counts.preempted == 1


def test_growing_replies_preempt_their_own_devices_and_not_anothers_only_one():
    server = Server(cache_tokens=200)
    for token in range(4):
        server.open("ann", [token] * 5, 80)
    server.step(3)
    bob = server.open("bob", [9], 80)
    server.finish()
    assert server.verifier.counts.preempted
    assert server.commit_times[bob][0] == 3
    assert server.never_paused(bob)


@pytest.mark.parametrize(("prompt_tokens", "preempted"), [(10, 0), (100, 1), (190, 2), (260, 0)])
def test_a_newcomer_preempts_only_as_many_as_it_needs_and_none_in_vain(prompt_tokens, preempted):
    # Each of Ann's replies takes 51 tokens and 32 of headroom, which leaves 51.
    server = Server(cache_tokens=300)
    for token in range(3):
        server.open("ann", [token] * 50, 5)
    server.step()
    server.open("bob", [9] * prompt_tokens, 5)
    server.finish()
    assert server.verifier.counts.preempted == preempted
    assert server.never_paused(0)


def test_devices_take_turns_at_one_place_in_the_order_that_they_were_told():
    server = Server(sequences=1)
    anns = [server.open("ann", [1], 3) for _ in range(3)]
    server.step()
    bobs = [server.open("bob", [2], 3) for _ in range(2)]
    server.step()
    assert server.places == {bobs[0]: 1, anns[1]: 2, bobs[1]: 3, anns[2]: 4}
    assert server.finish() == [anns[0], bobs[0], anns[1], bobs[1], anns[2]]
    assert not server.verifier.counts.preempted


def test_a_stream_of_short_prompts_does_not_starve_a_long_one():
    server = Server(cache_tokens=300)
    server.open("ann", [1], 10)
    long = server.open("ann", [2] * 280, 3)
    for index in range(40):
        server.open(f"guest {index}", [3], 4)
        server.step()
    # Ann's first reply takes 10 steps, and the guests who came meanwhile 4 more.
    assert server.commit_times[long][0] <= 15
    server.finish()


@pytest.mark.parametrize("devices", [["", "", ""], ["ann", "ann", "ann"], ["ann", "bob", "cat"]])
def test_one_device_or_one_reply_from_each_is_first_come_first_served(devices):
    server = Server(cache_tokens=200)
    for device, prompt in zip(devices, ([1] * 100, [2] * 100, [3]), strict=True):
        server.open(device, prompt, 5)
    assert server.step() == {0}
    assert server.places == {1: 1, 2: 2}
    server.finish()


@pytest.mark.parametrize("devices", [["", ""], ["ann", "ann"], ["ann", "bob"]])
def test_one_device_or_one_reply_from_each_preempts_the_newest(devices):
    server = Server(cache_tokens=120)
    older = server.open(devices[0], [1] * 40, 60)
    newer = server.open(devices[1], [2], 60)
    server.finish()
    assert server.never_paused(older)
    assert not server.never_paused(newer)


def test_a_devices_only_reply_keeps_its_place_when_it_resumes():
    server = Server(sequences=1)
    server.open("ann", [1], 9, reply_id=b"1")
    server.open("bob", [2], 9)
    server.step()
    resumed = server.open("ann", [1], 9, reply_id=b"1")
    assert server.step() == {resumed}


def test_a_reply_whose_prefix_is_being_copied_is_not_preempted_in_that_step():
    server = Server(cache_tokens=420, sequences=3)
    system_prompt = [1, 2] * 10
    server.open("ann", [5] * 20, 9)
    server.open("ann", [*system_prompt, *[3] * 200], 9, shared_tokens=20)
    server.step()
    server.open("bob", [*system_prompt, 4], 9, shared_tokens=20)
    server.open("cat", [6] * 250, 9)
    server.finish()
    assert server.verifier.counts.preempted == 1


@pytest.mark.parametrize("seed", range(10))
def test_any_mix_of_devices_gets_plain_decodings_text_with_few_preemptions(seed):
    rng = random.Random(seed)
    server = Server(cache_tokens=rng.choice([150, 300]), sequences=rng.choice([2, 4, 8]))
    for _ in range(8):
        device = rng.choice(["", "ann", "bob", "cat", "dan"])
        prompt = [1, 2] * 5 + rng.choices(range(16), k=rng.choice([1, 10, 70]))
        for _ in range(rng.choice([1, 1, 4])):
            server.open(device, prompt, rng.choice([2, 10, 50]), shared_tokens=10)
        server.step(rng.randint(1, 6))
    server.finish()
    assert server.verifier.counts.preempted <= len(server.requests)
