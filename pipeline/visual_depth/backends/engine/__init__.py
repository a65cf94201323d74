"""The shared-sweep engine: many variants of one prompt for little more than the price of one."""
