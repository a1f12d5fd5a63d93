"""Writes a folder as DeepSpeed's ZeRO-3 does, for any number of ranks."""

import torch


def write_zero_3(weights, folder, rank_count, *, with_moments=False):
    def share(tensor, rank):
        length = -(-tensor.numel() // rank_count)
        part = tensor.flatten()[rank * length : (rank + 1) * length].float()
        return torch.nn.functional.pad(part, (0, length - len(part)))

    (folder / "tag").mkdir(parents=True)
    (folder / "latest").write_text("tag")
    model = {
        "module": {name: torch.empty(0) for name in weights},
        "buffer_names": [],
        "param_shapes": [{name: each.shape for name, each in weights.items()}],
        "shared_params": {},
    }
    for rank in range(rank_count):
        flat = torch.cat([share(each, rank) for each in weights.values()])
        optimizer = {"zero_stage": 3, "partition_count": rank_count, "fp32_flat_groups": [flat]}
        if with_moments:
            optimizer["optimizer_state_dict"] = {"exp_avg": flat / 2, "exp_avg_sq": flat.square()}
        start = folder / "tag" / f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save(model, f"{start}_model_states.pt")
        torch.save({"optimizer_state_dict": optimizer}, f"{start}_optim_states.pt")
