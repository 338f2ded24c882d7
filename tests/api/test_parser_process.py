import asyncio
import operator

import psutil
import pytest

from gruserve.api.parser_process import ParserProcess
from gruserve.errors import BadInput, GruserveError, Overloaded


def test_a_lost_parser_costs_one_request_and_no_error_quotes_the_body():
    async def use(parser):
        others = set(psutil.Process().children())
        with pytest.raises(BadInput):
            await parser.load([b'{"a"'])
        await parser.load([b'"sec', b'ret"'])
        with pytest.raises(GruserveError, match=r"^reading a large body raised ValueError$"):
            await parser.apply(int)
        (process,) = set(psutil.Process().children()) - others
        process.kill()
        with pytest.raises(Overloaded):
            await parser.apply(len)
        await parser.load([b'{"a": 1}'])
        assert await parser.apply(operator.getitem, "a") == 1
        await parser.stop()
        assert set(psutil.Process().children()) <= others

    asyncio.run(use(ParserProcess()))
