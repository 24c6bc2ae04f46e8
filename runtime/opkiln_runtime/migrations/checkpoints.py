"""Upgrades the `torch.distributed.checkpoint` folders of 0.1 and 0.2.

PyTorch looks up each key of an optimiser's `state_dict` in the folder's index, and gives the optimiser no
say. So the index gains today's keys. It keeps the old ones, and no file of data changes.
"""

import pickle
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch


def upgrade(folder: Path, names: Mapping[str, str], settings: Mapping[str, object]) -> None:
    """`names` has each state array's new name, and `settings` what a param group did not store."""
    file = folder / ".metadata"
    index = pickle.loads(file.read_bytes())
    entries, places = index.state_dict_metadata, dict[str, list[Any]]()
    for chunk, place in index.storage_data.items():
        places.setdefault(chunk.fqn, []).append((chunk, place))

    def add(key: str, name: str, **elsewhere: Any) -> None:
        """An entry beside `key`, with its data unless that lies `elsewhere`."""
        if (new := f"{key.rpartition('.')[0]}.{name}") not in entries:
            *path, last = index.planner_data[key]  # a flattened state dict has dots in its last key
            entries[new], index.planner_data[new] = entries[key], (*path, new[len(key) - len(last) :])
            for chunk, place in places[key]:
                index.storage_data[replace(chunk, fqn=new)] = replace(place, **elsewhere)

    stored = {name: _store(folder / f"{name}.distcp", value) for name, value in settings.items()}
    for key, entry in list(entries.items()):
        *parents, name = key.split(".")
        if "state" in parents and name in names:
            add(key, names[name])
        elif "param_groups" in parents and not hasattr(entry, "chunks"):  # a setting that is no tensor
            for setting, place in stored.items():
                add(key, setting, **place)
    draft = file.with_name(".metadata.tmp")
    draft.write_bytes(pickle.dumps(index))
    draft.replace(file)


def _store(file: Path, value: object) -> dict[str, Any]:
    torch.save(value, file)
    return {
        "relative_path": file.name,
        "offset": 0,
        "length": file.stat().st_size,
        "transform_descriptors": None,
    }
