"""The engine, which answers many settings of one prompt for little more than the price of one."""
