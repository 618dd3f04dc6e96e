"""For ranks under PyTorch's own torchrun, which gloo otherwise aborts now and then as they exit."""

import atexit


@atexit.register
def await_gloo():
    from platoon_like.ddp.gloo import await_idle_threads

    await_idle_threads()
