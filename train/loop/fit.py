"""`fit`, the Python form of `roboshard train`. It names and documents every setting, and passes them to the trainer."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from typing_extensions import Never

from roboshard.loaders.augment import Augment, MirrorDimensions
from roboshard.loaders.options import Episodes, EpisodeWeights, Relative, SlotNames, Windows
from roboshard.train.loop.plan import make_plan
from roboshard.train.loop.trainer import run_plan
from roboshard.train.runs.session import Trained
from roboshard.transforms.normalization import Method

StrPath = str | os.PathLike[str]


def fit(
    refs: object = None,
    output: StrPath | None = None,
    *,
    resume: StrPath | None = None,
    config: StrPath | None = None,
    # The model.
    policy: str | None = None,
    size: Literal["base", "tiny"] | None = None,
    init: StrPath | None = None,
    backbone_weights: StrPath | None = None,
    text_encoder: StrPath | None = None,
    observe: Literal["pixels", "latents"] | None = None,
    predict_latents: float | None = None,
    # The optimization.
    steps: int | None = None,
    batch_size: int | None = None,
    grad_accumulation: int | None = None,
    seed: int | None = None,
    lr: float | None = None,
    lr_schedule: Literal["cosine", "constant"] | None = None,
    warmup_steps: int | None = None,
    weight_decay: float | None = None,
    grad_clip: float | None = None,
    ema: float | None = None,
    advantage_temperature: float | None = None,
    gamma: float | None = None,
    gpus: str | int | Sequence[int] | None = None,
    compile: bool | None = None,
    # Logging, validation and checkpoints.
    job_name: str | None = None,
    log_freq: int | None = None,
    wandb: str | None = None,
    eval_freq: int | None = None,
    eval_samples: int | None = None,
    save_checkpoint: bool | None = None,
    save_freq: int | None = None,
    keep_last: int | None = None,
    # Which samples there are.
    weights: str | Sequence[float] | None = None,
    names: Mapping[str, str] | None = None,
    episodes: Episodes | Mapping[str, Episodes] | None = None,
    episode_weights: EpisodeWeights | Mapping[str, EpisodeWeights] | None = None,
    drop_idle: bool | float | None = None,
    max_steps_per_episode: int | None = None,
    whole_windows: bool | None = None,
    # What a sample holds.
    cameras: SlotNames | None = None,
    latent_cameras: SlotNames | None = None,
    image_size: int | str | tuple[int, int] | None = None,
    chunk: int | None = None,
    stride: int | Mapping[str, int] | None = None,
    normalize: Method | None = None,
    normalize_state: Method | None = None,
    statistics: object = None,
    relative: Relative | Mapping[str, Relative] | None = None,
    action_kind: str | Mapping[str, str] | None = None,
    state_slots: SlotNames | None = None,
    action_slots: SlotNames | None = None,
    state_dim: int | None = None,
    action_dim: int | None = None,
    truncate: bool | None = None,
    history: int | None = None,
    windows: Windows | None = None,
    depth: SlotNames | None = None,
    extra: str | Sequence[str] | None = None,
    # Augmentation.
    augment: bool | Augment | Mapping[str, Any] | None = None,
    augment_jitter: float | None = None,
    augment_brightness: float | None = None,
    augment_contrast: float | None = None,
    augment_saturation: float | None = None,
    augment_hue: float | None = None,
    augment_grayscale: float | None = None,
    augment_perspective: float | None = None,
    augment_distortion: float | None = None,
    augment_crop: float | None = None,
    augment_crop_side: float | None = None,
    augment_mirror: float | None = None,
    augment_mirror_state: MirrorDimensions = None,
    augment_mirror_action: MirrorDimensions = None,
    # The order of the samples, and how they are read.
    order: Literal["global", "interleaved"] | None = None,
    run_length: int | None = None,
    lanes: int | None = None,
    num_workers: int | None = None,
    read_ahead: int | str | None = None,
    direct_io: bool | None = None,
    in_flight: int | None = None,
    deadline: float | None = None,
    cache_dir: StrPath | None = None,
    cache_limit: int | str | None = None,
    loader: Mapping[str, Any] | None = None,
    **misspelled: Never,
) -> Trained:
    """Train a policy by imitation, or resume such a run. The options are the flags of `roboshard train`.

    An option that is None counts as not given. Its value then comes from the `config` file, or else from the run that
    is resumed, or, for the model's shape, from the checkpoint of `init`. Only after those does the default below apply.

    Options marked * take one value, or `{dataset: value}` by name or reference. `ShardLoader` and `Augment` say more
    about the options that they have too.

    Args:
        refs: The data: a version (STORE, STORE@tag, STORE@ID or a result of `build`), a list of versions, or
            `{version: weight}`. With `resume` it is needed only if a store has moved.
        output: The run's folder, which must not hold a run yet. With `resume`, a new folder makes a branch.
        resume: RUN or RUN@STEP, to continue from that checkpoint. The options that decide the model, the samples and
            their order cannot be changed then.
        config: A YAML file whose keys are these arguments.

        policy: "act", "flow", or "MODULE:CLASS" for a subclass of `Policy`. Default: "act".
        size: The model's size. "tiny" trains on a CPU and downloads nothing. Default: "base".
        init: RUN or RUN@STEP, whose weights are fine-tuned with a new optimizer and new statistics.
        backbone_weights: A safetensors file or a hub repository with the image encoder's first weights, or "none". By
            default ImageNet's at size "base", and none at "tiny".
        text_encoder: How instructions are read: "words", "stored", "none", or a pretrained model's hub name or folder.
            By default it is chosen from the policy, the size and the number of distinct instructions.
        observe: Whether the flow policy sees the images, or the first frame of the video latents. Default: "pixels".
        predict_latents: The weight of the flow policy's loss for predicting future video latents. Default: 0.0.

        steps: The number of optimizer steps in all, including those before a resume. Default: 20000.
        batch_size: The samples in one forward pass, on each GPU. Default: 16.
        grad_accumulation: The batches in one optimizer step. Default: 1.
        seed: Fixes the initial weights, the order of the samples and all noise. Default: 1000.
        lr: AdamW's peak learning rate. By default it comes from the policy's `learning_rates`.
        lr_schedule: What follows the warm-up. The cosine falls to a hundredth of the peak. Default: "cosine".
        warmup_steps: The length of the linear warm-up. By default a twentieth of `steps`, up to 1000.
        weight_decay: AdamW's weight decay. Default: 0.0001.
        grad_clip: The largest gradient norm, or 0 for no limit. Default: 10.0.
        ema: The decay, such as 0.999, of a moving average of the weights, which is then validated and deployed.
        advantage_temperature: If set, each sample's loss is weighted by exp(advantage / advantage_temperature). The
            advantage is the step's discounted return, in standard deviations from its dataset's mean.
        gamma: The discount of the returns in that advantage. Default: 0.99.
        gpus: Device indices such as "0,1" (not a count), "all", or "none" for the CPU. By default the first GPU, if
            there is one. `fit` starts no other ranks, so for several GPUs, run the script with torchrun or srun.
        compile: Whether to use `torch.compile`. Default: False.

        job_name: A label for the run. By default the policy's name.
        log_freq: The steps between two lines of metrics. Default: 100.
        wandb: PROJECT or ENTITY/PROJECT, to log to Weights & Biases as well.
        eval_freq: The steps between two validations, or 0 for none. Default: 1000.
        eval_samples: The most held-out samples that a validation uses. Default: 2048.
        save_checkpoint: Whether any checkpoint is written. Default: True.
        save_freq: The steps between two checkpoints. The last step and a stop also save. Default: 5000.
        keep_last: Keep only this many of the latest checkpoints, and the one with the best validation.

        weights: In a mixture, each dataset's proportion of the samples. By default its size.
        names: `{ref: name}`, for a dataset that should not be named after the last part of its store's path.
        episodes: * The numbers of the episodes to train on, as in "0:10,12". Validation ignores it.
        episode_weights: * Each episode's proportion of its dataset's samples: `{number: weight}`, or a table's path.
        drop_idle: Leave out steps after which nothing changes by this many standard deviations. True means 0.01.
        max_steps_per_episode: Use at most this many evenly spaced steps of each episode.
        whole_windows: Leave out the steps for which a requested window would need padding. Default: False.

        cameras: Camera names in order, or for a mixture `{slot: names}`. By default all cameras.
        latent_cameras: The same, for the video latents.
        image_size: Scale images to 224, "180x320" or (height, width). By default they keep their stored size.
        chunk: The number of actions in a prediction. By default the store's.
        stride: * The recorded steps between two actions of a chunk, or two entries of a window.
        normalize: The method that normalizes states and actions. By default the store's.
        normalize_state: Another method, for the state alone.
        statistics: "pooled" to normalize all datasets by one set of statistics, or a version whose statistics to use.
        relative: * Predict actions relative to the state: True, a list of dimensions, or
            `{action dimension: state dimension}`. Default: False.
        action_kind: * "position" or "velocity". `relative` and `stride` refuse actions that look like displacements,
            and this overrides that guess.
        state_slots: `{slot: names}`, which lines up the state's dimensions across a mixture.
        action_slots: The same, for the action.
        state_dim: Pad the state with zeros to this width. By default the widest dataset's.
        action_dim: The same, for the action.
        truncate: Whether those four options may leave dimensions out. Default: False.
        history: The earlier steps whose observations a sample also has. Only for your own policy. Default: 0.
        windows: `{key: offsets}`, which adds that key's values at other steps. Only for your own policy.
        depth: The depth maps to load, in the forms of `cameras`; by default none. Only for your own policy.
        extra: The names of extra tracks to load. Only for your own policy.

        augment: True for the default augmentation, an `Augment`, or a dict of its fields. Each `augment_*` option
            sets one field, and also turns augmentation on. Default: False.
        augment_jitter: The probability of changing brightness, contrast, saturation and hue. Default: 0.5.
        augment_brightness: The largest relative change in brightness. Default: 0.15.
        augment_contrast: The largest relative change in contrast. Default: 0.15.
        augment_saturation: The largest relative change in saturation. Default: 0.15.
        augment_hue: The largest change in hue, as a fraction of a full turn. Default: 0.05.
        augment_grayscale: The probability of turning an image grey. Default: 0.025.
        augment_perspective: The probability of a perspective warp. Default: 0.3.
        augment_distortion: How far that warp can move a corner, as a fraction of half the side. Default: 0.15.
        augment_crop: The probability of a random crop. Default: 0.0.
        augment_crop_side: The fraction of each side that a crop keeps. Default: 0.9.
        augment_mirror: The probability of flipping all of a sample's cameras. Default: 0.0.
        augment_mirror_state: * The dimensions of the state that change sign in a flipped sample.
        augment_mirror_action: * The same, for the action.

        order: "global" shuffles single samples, and "interleaved" reads several adjacent steps in one request. By
            default "interleaved" if any store is remote.
        run_length: How many adjacent steps one read fetches. By default 1, or in the interleaved order up to 16.
        lanes: How many such sequences the interleaved order takes steps from in turn. By default, for each rank, 240
            or the batch size if that is more.
        num_workers: The loader's processes for each GPU, at most one a core. With 0 the loader chooses. Default: 4.
        read_ahead: The memory for prefetching on each rank, in bytes or like "1GB".
        direct_io: Whether to bypass the page cache. By default only for data that is large for the machine's memory.
        in_flight: The most requests to an object store at a time. Default: 256.
        deadline: The seconds for which a failed request is retried. By default 120.
        cache_dir: A folder that keeps what is read from an object store.
        cache_limit: The largest size of that cache, in bytes or like "200GB".
        loader: The options that a run's `config.json` lists under "loader", such as `stride`, as one dict.
        **misspelled: Takes no valid option. It lets an unknown name raise a ConfigError with the nearest known one.

    Returns:
        The run's folder, the step that was reached, and whether the run finished or was asked to stop.

    Raises:
        ConfigError: If an option is unknown or invalid, or conflicts with the data or with the resumed run.
        RoboshardError: If the loss or a gradient is not finite, or the data or the run's folder fails.
    """
    arguments = dict(locals())
    del arguments["misspelled"]
    return run_plan(make_plan(arguments | misspelled))  # `make_plan` refuses the names that it does not know.
