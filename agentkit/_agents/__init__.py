"""The public face of the kernel: agents, their context, and the runtime that hosts them."""
