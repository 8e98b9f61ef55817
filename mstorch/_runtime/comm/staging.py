"""A GPU's tensors on a transport that reads the host's memory."""

from collections.abc import Callable

from torch import Tensor

from .transport import Request, Wait


def through_host(start: Callable[[Request], Wait[Tensor]], request: Request) -> Wait[Tensor]:
    """Run a collective on copies. It waits for the GPU, so it is for sharing one, not for speed."""
    device, distinct = request.sends[0].device, {id(x): x for x in request.sends}
    copies = {key: x.detach().cpu() for key, x in distinct.items()}
    sends = [copies[id(x)] for x in request.sends]
    rooms = [place.new_empty(place.shape, device="cpu") for place in request.receives]
    arrived = start(request._replace(sends=sends, receives=rooms))

    def wait() -> Tensor:
        result = arrived()
        for place, room in zip(request.receives, rooms):
            place.copy_(room)
        return result if rooms else result.to(device)

    return wait
