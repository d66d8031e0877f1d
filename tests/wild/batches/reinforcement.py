"""Real batches: reinforcement learning."""

import numpy as np
import torch

from tests.wild.case import Case, each, rand, real


@real
def torchrl_replay():
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(8))
    buffer.extend(
        TensorDict(
            {"obs": rand(0, 8, 3), "action": torch.arange(8), "next": {"obs": rand(1, 8, 3), "reward": rand(2, 8, 1)}},
            [8],
        )
    )
    return Case(lambda ix: buffer[torch.tensor(list(ix))], _td_view)


def _td_view(td):
    return {"type": type(td).__name__, "size": tuple(td.batch_size), "names": td.names, **td.to_dict()}


@real
def tianshou_batch():
    from tianshou.data import Batch

    def step(i):
        return Batch(obs=Batch(image=rand(i, 3, 4), mask=np.ones(3, bool)), act=torch.tensor(i), rew=i / 2)

    return Case(each(step, Batch.stack))


@real
def stable_baselines_samples():
    from gymnasium.spaces import Box
    from stable_baselines3.common.buffers import ReplayBuffer

    buffer = ReplayBuffer(8, Box(0, 1, (3,)), Box(0, 1, (2,)), "cpu")
    for i in range(8):
        buffer.add(rand(i, 3).numpy(), rand(i + 1, 3).numpy(), rand(i, 2).numpy(), np.ones(1), np.zeros(1), [{}])
    return Case(lambda ix: buffer._get_samples(np.array(list(ix))))
