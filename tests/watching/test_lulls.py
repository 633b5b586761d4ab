"""Subscribers work while the engine waits for the device or is idle, and are never starved."""

import asyncio

from s1_engine.watching import lulls


async def is_held(waiting):
    await asyncio.wait([waiting], timeout=0.05)
    return not waiting.done()


def test_a_request_holds_subscribers_back_except_while_the_device_runs(monkeypatch):
    monkeypatch.setattr(lulls, "_PATIENCE_SECONDS", 3600)

    async def run():
        gate = lulls.Lulls()
        await gate.wait()
        with gate.request():
            first, second = (asyncio.create_task(gate.wait()) for _ in range(2))
            assert await is_held(first)
            with gate.awaiting_device():
                await asyncio.gather(first, second, gate.wait())
            third = asyncio.create_task(gate.wait())
            assert await is_held(third)
            third.cancel()
        assert await is_held(asyncio.create_task(gate.wait()))  # The response is on its way.

    asyncio.run(asyncio.wait_for(run(), 60))


def test_without_a_lull_subscribers_take_single_turns():
    async def run():
        gate = lulls.Lulls()
        with gate.request():
            waiting = [asyncio.create_task(gate.wait()) for _ in range(3)]
            done, held = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            assert (len(done), len(held)) == (1, 2)
            await asyncio.gather(*held)

    asyncio.run(asyncio.wait_for(run(), 60))
