import asyncio
import contextlib

from lorafleet.cluster.common.periodic import repeat


def test_chore_that_swallows_a_cancellation_still_ends():
    async def work():
        begun, swallowed = asyncio.Event(), []

        async def chore():
            begun.set()
            if not swallowed:
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.sleep(60)
                swallowed.append(True)

        task = repeat("Testing", 0.01, chore)
        await begun.wait()
        task.cancel()
        await asyncio.wait([task], timeout=10)
        return swallowed, task.cancelled(), len(asyncio.all_tasks())

    assert asyncio.run(work()) == ([True], True, 1)
