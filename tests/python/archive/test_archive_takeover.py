# SPDX-License-Identifier: MIT
"""install(checkpoints=True), under the real frameworks that call torch.save and torch.load."""

import warnings

import pinned.torch
import pytest
import torch
import torch.distributed.checkpoint as dcp
from archives import moved, noise
from checkpoints import assert_same, to
from pinned.torch._archive import stock
from support import MiB, isolated
from torch import load, save

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 1200
SAMPLES = [
    {"x": noise(WIDTH, seed=n) / 256, "labels": noise(WIDTH, seed=-n) / 256} for n in range(6)
]


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.losses = []

    def forward(self, x, labels):
        loss = torch.nn.functional.mse_loss(super().forward(x), labels)
        self.losses.append(loss.item())
        return {"loss": loss}


def with_trainer(folder, resume):
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        save_steps=3,
        per_device_train_batch_size=1,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model := Model(), arguments, train_dataset=SAMPLES)
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-3") if resume else None)
    return model.losses


def with_lightning(folder, resume):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module = Module()
    module.model = Model()
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1)
    trainer = lightning.Trainer(devices=1, max_epochs=2, callbacks=[saver], logger=False)
    data = torch.utils.data.DataLoader(SAMPLES[:3])
    trainer.fit(module, data, ckpt_path=folder / "step=3.ckpt" if resume else None)
    return module.model.losses


def resuming_check(train, folder):
    def losses(name, resume):
        torch.manual_seed(resume)  # a resumed model starts from other weights
        return train(folder / name, resume)

    whole = losses("stock", False)
    assert losses("stock", True) == whole[3:] and len(set(whole)) == 6
    pinned.torch.install(checkpoints=True)
    with moved() as counts:
        assert losses("ours", False) == whole
        assert losses("ours", True) == losses("stock", True) == whole[3:]
    moments = 2 * 4 * WIDTH * WIDTH
    assert counts["read"] >= 2 * moments and counts["written"] >= 2 * moments


def test_trainer_resumes_to_the_same_loss(tmp_path):
    pytest.importorskip("transformers")
    trainer_check(tmp_path=tmp_path)


def test_lightning_resumes_to_the_same_loss(tmp_path):
    pytest.importorskip("lightning")
    lightning_check(tmp_path=tmp_path)


@isolated
def trainer_check(tmp_path):
    resuming_check(with_trainer, tmp_path)


@isolated
def lightning_check(tmp_path):
    resuming_check(with_lightning, tmp_path)


@isolated
def test_an_unchanged_distributed_checkpoint_is_stocks_and_goes_through_the_loader(tmp_path):
    state = to({"a": noise(9 * MiB), "b": noise(9), "c": noise(17 * MiB, seed=1)}, DEVICE)
    dcp.save(state, checkpoint_id=tmp_path / "stock")
    pinned.torch.install(checkpoints=True)
    loaded = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    with moved() as counts:
        dcp.save(state, checkpoint_id=tmp_path / "ours")
        dcp.load(loaded, checkpoint_id=tmp_path / "ours")
    assert_same(loaded, state)
    assert counts["read"] == 26 * MiB and counts["written"] > 26 * MiB
    assert len({file.read_bytes() for file in tmp_path.glob("*/*.distcp")}) == 1


@isolated
def test_only_install_changes_pytorchs_functions_wherever_they_were_imported(tmp_path):
    for installed in (False, True):
        if installed:
            pinned.torch.install(checkpoints=True)
        with moved() as counts:
            save(noise(9 * MiB), tmp_path / "file")
            load(tmp_path / "file")
        assert bool(counts["read"]) == bool(counts["written"]) == installed
    assert (torch.save, torch.load) == (save, load)
    # Others open archives through the same names.
    assert torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "file") == []


@isolated(TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1")
def test_warnings_point_at_the_caller(tmp_path):
    save(1, tmp_path / "file")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pinned.torch.load(tmp_path / "file")
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("name", ["SAVED_STORAGES", "SAVED_LOCATION"])
@isolated
def test_a_missing_local_variable_of_pytorchs_turns_the_takeover_off(tmp_path, name):
    setattr(stock, name, "gone")
    pinned.torch.install(checkpoints=True)
    tensor = noise(9 * MiB)
    with pytest.warns(UserWarning, match="leaves torch.save.*gone") as warned:
        for _ in range(2):
            with moved() as counts:
                save(tensor, tmp_path / "file")
                assert torch.equal(load(tmp_path / "file"), tensor)
    assert len(warned) == 1 and not any(counts.values())
