"""One network in training."""

from torch import Tensor

from isofm.nets import Network
from isofm.training.ema import EMA
from isofm.training.optimizer import Optimizer, OptimizerSettings


class TrainState:
    """A network with its optimizer and its EMA."""

    def __init__(self, net: Network, settings: OptimizerSettings) -> None:
        self.net = net.train()
        self.optimizer = Optimizer(net, net.get_muon_parameters() if settings.muon_lr else [], settings)
        self.ema = EMA(net)

    def apply_gradients(self, lr_multiplier: Tensor, ema_weight: Tensor) -> Tensor:
        """Step the optimizer and the EMA. Returns 1, or 0 if a gradient was not finite."""
        is_finite = self.optimizer.step(lr_multiplier)
        self.ema.update(ema_weight, is_finite)
        return is_finite

    def state_dict(self) -> dict[str, Tensor]:
        """The live tensors by name: copying into them restores the state."""
        return (
            self.net.state_dict(prefix="net.")
            | self.ema.net.state_dict(prefix="ema.")
            | {f"optimizer.{name}": tensor for name, tensor in self.optimizer.state_dict().items()}
        )
