"""The operators of `sgl_kernel` that speculation needs, under their names. `boot` finds them."""

import ctypes
from typing import Any

import torch


def assign_req_to_token_pool_cpu(
    rows: Any, table: Any, starts: Any, ends: Any, slots: Any, _width: int
) -> None:
    parts = slots.split((ends - starts).tolist())
    for row, start, end, part in zip(rows, starts, ends, parts, strict=True):
        table[row, start:end] = part


def assign_extend_cache_locs_cpu(
    rows: Any, table: Any, starts: Any, ends: Any, out: Any, _width: int
) -> None:
    slots = torch.cat([table[r, a:b] for r, a, b in zip(rows, starts, ends, strict=True)])
    out[: len(slots)] = slots


def assign_draft_cache_locs_contiguous_cpu(
    rows: Any, table: Any, lengths: Any, out: Any, width: int, branches: int, steps: int
) -> None:
    assign_extend_cache_locs_cpu(rows, table, lengths, lengths + branches * steps, out, width)


def fill_bonus_tokens_cpu(accepted: Any, lengths: Any, out: Any, stride: int) -> None:
    out[:] = accepted.view(-1, stride)[torch.arange(len(lengths)), lengths.long() - 1]


def fill_accept_out_cache_loc_cpu(accepted: Any, slots: Any, out: Any) -> None:
    chosen = slots[accepted[accepted >= 0].long()]
    out[: len(chosen)] = chosen


def copy_all_layer_kv_cache_cpu(addresses: Any, strides: Any, to: Any, sources: Any) -> None:
    for address, stride in zip(addresses.tolist(), strides.tolist(), strict=True):
        rows = [ctypes.string_at(address + slot * stride, stride) for slot in sources.tolist()]
        for slot, row in zip(to.tolist(), rows, strict=True):
            ctypes.memmove(address + slot * stride, row, stride)


def build_tree_kernel_efficient_cpu(
    tables: Any, selected: Any, lengths: Any, mask: Any, *rest: Any
) -> None:
    *outputs, branches, _depth, size, _mode = rest
    trees = mask[: len(lengths) * size**2].view(-1, size, size)
    trees[:] = torch.eye(size, dtype=torch.bool)
    for tree, table, nodes in zip(trees, tables.tolist(), selected.tolist(), strict=True):
        for node, choice in enumerate(nodes, 1):
            parent = nodes.index(table[choice // branches]) + 1 if choice >= branches else 0
            tree[node] |= tree[parent]
    reconstruct_indices_from_tree_mask(trees, lengths, *outputs, len(lengths), size)


def reconstruct_indices_from_tree_mask(mask: Any, lengths: Any, *rest: Any) -> None:
    *outputs, rows, size = rest
    positions, index, children, siblings = (each.view(rows, size) for each in outputs)
    trees = mask.view(rows, size, size)
    positions[:] = lengths[:, None] + trees.sum(-1) - 1
    index[:] = torch.arange(rows * size).view(rows, size)
    children[:], siblings[:] = -1, -1
    for row, tree in enumerate(trees.tolist()):
        for node in range(size - 1, 0, -1):
            parent = max(earlier for earlier in range(node) if tree[node][earlier])
            siblings[row, node] = children[row, parent]
            children[row, parent] = node


def verify_tree_greedy_cpu(**tensors: Any) -> None:
    names = "candidates", "retrive_index", "retrive_next_token", "retrive_next_sibling"
    best = tensors["target_predict"].flatten().tolist()
    rows = zip(*(tensors[name].tolist() for name in names), strict=True)
    for row, (drafts, index, children, siblings) in enumerate(rows):
        node, depth = 0, 0
        while node >= 0 and depth < tensors["accept_index"].shape[1]:
            tensors["predicts"][index[node]] = token = best[index[node]]
            tensors["accept_index"][row, depth] = index[node]
            tensors["accept_token_num"][row] = depth
            node, depth = children[node], depth + 1
            while node >= 0 and drafts[node] != token:
                node = siblings[node]
