"""What lfc adds to transformers' routers, worked out from their logits and their choices."""

import torch


class Routers:
    def __init__(self, model, recipe):
        self.settings, self.length = recipe["moe"], recipe["seq_length"]
        self.is_sigmoid = model.config.model_type == "deepseek_v3"
        self.seen = []
        self.history = {"balance_loss": [], "z_loss": [], "busiest_expert": []}
        for module in model.modules():
            if type(module).__name__.endswith("Router"):
                module.register_forward_hook(lambda router, _, out: self.seen.append((router, out)))

    def end_step(self):
        """Moves the correction biases, and returns what the step adds to its objective."""
        balance, z, busiest = 0, 0, 0
        for router, (logits, _, chosen) in self.seen:
            experts = logits.shape[-1]
            logits = logits.view(-1, self.length, experts)
            rows = chosen.reshape(len(logits), -1)
            counts = torch.stack([row.bincount(minlength=experts) for row in rows])
            scores = logits.sigmoid() if self.is_sigmoid else logits.softmax(2)
            shares = (scores / scores.sum(2, keepdim=True)).mean(1)
            loads = counts * experts / rows.shape[1]
            balance += (loads * shares).sum(1).mean()
            z += logits.logsumexp(2).square().mean()
            busiest += loads.amax(1).mean() / len(self.seen)

            direction = torch.sign(counts.sum() - experts * counts.sum(0))
            for name, bias in router.state_dict().items():
                if "correction_bias" in name:
                    bias += self.settings["bias_update_rate"] * direction
        self.seen.clear()
        for values, value in zip(self.history.values(), (balance, z, busiest), strict=True):
            values.append(value.item())
        return self.settings["balance_loss"] * balance + self.settings["z_loss"] * z
