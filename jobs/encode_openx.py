#!/usr/bin/env python
"""Encode an Open-X dataset's episodes with the Wan VAE, and export OUTPUT/episode_000000/encoded_video.pth and so on.

Under `ray job submit` it uses the cluster, and otherwise this machine. Running it again finishes an interrupted run.
"""

import argparse
import os

from roboshard import cli, pipeline
from roboshard.pipeline.exports.wan import export_wan


def declare(parser: argparse.ArgumentParser) -> None:
    required = parser.add_argument_group("required")
    required.add_argument("--dataset_path", metavar="DIR", required=True, help="The Open-X dataset's folder or URL.")
    required.add_argument("--text_encoder_path", metavar="FILE", required=True, help="The weights of umT5.")
    required.add_argument("--vae_path", metavar="FILE", required=True, help="The weights of the Wan VAE.")
    required.add_argument("--output_dir", metavar="DIR", required=True, help="The folder for the .pth files.")
    parser.add_argument("--max_episodes", metavar="N", type=int, help="Take only the first N episodes. Default: all.")
    parser.add_argument("--store", metavar="STORE", help="The store that keeps the latents. Default: OUTPUT_DIR.store.")
    parser.add_argument("--config", metavar="FILE.yaml", help="A file with any other settings of `roboshard build`.")


def run(arguments: argparse.Namespace) -> None:
    store = arguments.store or arguments.output_dir.rstrip("/") + ".store"
    is_ray_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ  # `ray job submit` sets it
    built = pipeline.build(
        arguments.dataset_path,
        store,
        config=arguments.config,
        latents="episode",
        no_frames=True,
        vae=arguments.vae_path,
        text_encoder=arguments.text_encoder_path,
        episodes=None if arguments.max_episodes is None else f"0:{arguments.max_episodes}",
        ray="auto" if is_ray_job else None,
    )
    export_wan(built, arguments.output_dir)
    cli.show(built)


ENCODE = cli.Command(
    usage="--dataset_path DIR --text_encoder_path FILE --vae_path FILE --output_dir DIR [FLAG...]",
    description=__doc__,
    examples=[
        cli.Example(
            "Encode the first hundred episodes.",
            "--dataset_path data/bridge --text_encoder_path umt5.pth --vae_path vae.pth --output_dir encoded "
            "--max_episodes 100",
        )
    ],
    declare=declare,
    run=run,
)

if __name__ == "__main__":
    ENCODE.run_as_script()
