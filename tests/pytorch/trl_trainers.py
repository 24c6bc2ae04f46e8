"""TRL's trainers, with a few words of data."""

import copy

import pytest


def trl_trainer(kind, model, folder, **arguments):
    trl = pytest.importorskip("trl")
    import datasets
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(96)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0", pad_token="w0")
    row, more, extra = {
        "SFT": ({"text": "w1 w2 w3 w4"}, {}, {}),
        "DPO": ({"prompt": "w1 w2 ", "chosen": "w3 w4 ", "rejected": "w5 w6 "}, {}, {}),
        "GRPO": (
            {"prompt": "w1 w2"},
            {"num_generations": 2, "max_completion_length": 4},
            {"reward_funcs": lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids]},
        ),
    }[kind]

    return getattr(trl, f"{kind}Trainer")(
        model,
        args=getattr(trl, f"{kind}Config")(str(folder), **arguments, **more),
        train_dataset=datasets.Dataset(datasets.table.InMemoryTable.from_pylist([row] * 6), fingerprint=kind),
        processing_class=tokenizer,
        **extra | ({"ref_model": copy.deepcopy(model)} if kind == "DPO" else {}),
    )
