"""GRPO with k1 in the reward, written on `tetherlm.Trainer`: python examples/own_loop.py"""

import random

import torch

import tetherlm


def grpo_step(trainer, prompts, reward, beta=0.05, learning_rate=2e-5, size=8, length=16):
    """`reward(index, episode)` scores a completion of `prompts[index]`. Returns the step's metrics."""
    groups = trainer.sample(prompts, num_generations=size, max_completion_length=length)
    rewards = torch.tensor([[reward(index, one) for one in group] for index, group in enumerate(groups)])
    reference = trainer.logprobs(groups, reference=True)

    def loss(index, logprobs):
        sums = torch.stack([one.sum() for one in logprobs])
        k1 = sums.detach() - torch.stack([one.sum() for one in reference[index]])
        penalised = rewards[index].to(k1) - beta * k1
        return -((penalised - penalised.mean()) * sums).sum() / (len(prompts) * size * length)

    trainer.forward_backward(groups, loss)
    return trainer.optim_step(learning_rate) | {"reward": rewards.mean().item()}


if __name__ == "__main__":
    sums = {f"What is {a}+{b}?": str(a + b) for a in range(20) for b in range(20)}
    with tetherlm.Trainer("HuggingFaceTB/SmolLM2-135M-Instruct") as trainer:
        for step in range(1, 9):
            prompts = random.Random(step).sample(list(sums), 8)

            def ends_with_the_sum(index, episode, prompts=prompts):
                return float(trainer.decode(episode).rstrip(".").endswith(f" {sums[prompts[index]]}"))

            print(step, grpo_step(trainer, prompts, ends_with_the_sum))
        trainer.save_model("runs/own-loop")
