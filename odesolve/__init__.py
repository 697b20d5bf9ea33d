from ._loop.while_loop import while_loop
