"""Time and peak memory of importing two Meta shards, and a DCP."""

import json
import shutil
from pathlib import Path

import torch

import isologit
from benchmarks import commands
from benchmarks.build import measure
from benchmarks.models import model_folder


def write_meta_shards(source: Path, folder: Path) -> None:
    module = isologit.load(source, dtype=None)
    folder.mkdir()
    for rank in range(2):
        state = module.state_dict().items()
        shard = {
            name: x.chunk(2, int(name.endswith(("wo.weight", "w2.weight"))))[rank].clone() if x.ndim == 2 else x.clone()
            for name, x in state
        }
        torch.save(shard, folder / f"consolidated.0{rank}.pth")
    params = {key: getattr(module.config, key) for key in ("dim", "n_heads", "n_kv_heads", "norm_eps", "rope_theta")}
    (folder / "params.json").write_text(json.dumps(params))


def main() -> None:
    options = commands.parser(__doc__, ["1B", "1B-deep"]).parse_args()
    folder, out = options.work / "to-import", options.work / "out"
    for model in options.models:
        for name, write in (
            ("Meta", write_meta_shards),
            ("DCP", lambda *paths: isologit.native_to_dcp(*paths, verify=False)),
        ):
            write(model_folder(model, options.work), folder)
            seconds, megabytes = measure(commands.isologit("convert", "import", folder, out), out)
            shutil.rmtree(folder)
            print(f"{model:8} {name:5} {seconds:6.1f} s {megabytes:6.0f} MB", flush=True)


if __name__ == "__main__":
    main()
