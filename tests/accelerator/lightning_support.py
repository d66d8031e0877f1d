import torch

from tests.accelerator.device import DEVICE, SIMULATED
from tests.helpers import QUIET


def accelerator(pl):
    class Simulated(pl.accelerators.Accelerator):
        setup_device = teardown = lambda *args: None
        parse_devices = staticmethod(lambda devices: devices)
        get_parallel_devices = staticmethod(lambda devices: [DEVICE])
        auto_device_count = staticmethod(lambda: 1)
        is_available = staticmethod(lambda: True)
        name = staticmethod(lambda: "sim")

    return Simulated() if SIMULATED else DEVICE.type


def trainer(pl, **options):
    defaults = {"max_epochs": 1, "devices": 1, "strategy": pl.strategies.SingleDeviceStrategy(DEVICE)}
    return pl.Trainer(accelerator=accelerator(pl), **QUIET | defaults | options)


def ddp_strategy(pl):
    """The stock strategy, on a process group that the test has made, and without CUDA's own stream."""

    class Strategy(pl.strategies.DDPStrategy):
        setup_distributed = barrier = lambda *args, **kwargs: None
        broadcast = reduce = lambda self, value, *args, **kwargs: value

        def _setup_model(self, model):
            device_ids = self.determine_ddp_device_ids()
            return torch.nn.parallel.DistributedDataParallel(model, device_ids=device_ids, init_sync=False)

    return Strategy(parallel_devices=[DEVICE])
