from typing import Any, ClassVar

import numpy as np
import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput
from diffusers.image_processor import VaeImageProcessor
from diffusers.loaders import StableDiffusionLoraLoaderMixin
from diffusers.utils.torch_utils import randn_tensor
from transformers import AutoModel


class FlowPipeline(DiffusionPipeline, StableDiffusionLoraLoaderMixin):
    """Text to image by flow matching, with a frozen language model reading the prompt."""

    model_cpu_offload_seq = "text_encoder->unet->vae"
    _optional_components: ClassVar = ["text_encoder", "vae"]
    _lora_loadable_modules: ClassVar = ["unet"]

    def __init__(
        self,
        unet,
        scheduler,
        tokenizer,
        text_encoder,
        vae,
        conditioning=None,
        statistics=None,
        sampling=None,
    ):
        super().__init__()
        if text_encoder is None:  # it is on the Hub
            text_encoder = AutoModel.from_pretrained(conditioning["name"], dtype=torch.float32)
        self.register_modules(
            unet=unet, scheduler=scheduler, tokenizer=tokenizer, text_encoder=text_encoder, vae=vae
        )
        self.register_to_config(conditioning=conditioning, statistics=statistics, sampling=sampling)

    @classmethod
    def lora_state_dict(cls, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        parts = super().lora_state_dict(*args, **kwargs)
        if any(name.startswith("unet.") for name in parts[0]):
            return tuple(parts)
        return tuple(part and {f"unet.{k}": v for k, v in part.items()} for part in parts)

    def encode_prompt(self, prompts: list[str]) -> dict[str, torch.Tensor]:
        """The UNet's arguments for these prompts: their states and a mask."""
        settings = self.config.conditioning
        template = caption_template(self.tokenizer)
        tokens = caption_batch(
            self.tokenizer, template, prompts, settings["max_tokens"], settings["mask_template"]
        )
        tokens = {name: values.to(self._execution_device) for name, values in tokens.items()}
        states = caption_states(
            self.text_encoder, tokens, settings["layers"], self.config.statistics
        )
        return {
            "encoder_hidden_states": states.to(self.unet.dtype),
            "encoder_attention_mask": tokens["text_mask"],
        }

    @torch.no_grad()
    def __call__(
        self,
        prompt: str | list[str],
        height: int | None = None,
        width: int | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        negative_prompt: str | None = None,
        num_images_per_prompt: int = 1,
        generator: torch.Generator | list[torch.Generator] | None = None,
        output_type: str = "pil",
    ) -> ImagePipelineOutput:
        """Pictures in `.images`, as "pil", "np", "pt" or "latent". Defaults are the run's own."""
        usual = self.config.sampling
        vae = self.vae
        on_pixels = self.unet.config.get("_on_pixels")
        if not (vae or on_pixels or output_type == "latent"):
            raise ValueError('This model has no VAE. Give it one, or ask for output_type="latent".')
        factor = vae_factor(vae) if vae or on_pixels else 8
        rows, columns = self.unet.config.sample_size
        height = height or rows * factor
        width = width or columns * factor
        if height % factor or width % factor:
            raise ValueError(f"height and width must be multiples of {factor}.")
        scale = usual["guidance"] if guidance_scale is None else guidance_scale
        negative = usual["negative_prompt"] if negative_prompt is None else negative_prompt
        prompts = [text.strip() for text in np.repeat(prompt, num_images_per_prompt)]
        wanted = self.encode_prompt(prompts)
        unwanted = self.encode_prompt([negative] * len(prompts))

        shape = len(prompts), self.unet.config.in_channels, height // factor, width // factor
        latents = randn_tensor(shape, generator, self._execution_device)
        self.scheduler.set_timesteps(num_inference_steps or usual["steps"], latents.device)
        for step in self.progress_bar(self.scheduler.timesteps):
            inputs = latents.to(self.unet.dtype), step.floor()
            velocity = self.unet(*inputs, **wanted).sample.float()
            if scale != 1:
                velocity = self.unet(*inputs, **unwanted).sample.float().lerp(velocity, scale)
            latents = self.scheduler.step(velocity, step, latents).prev_sample

        images = latents
        if vae and output_type != "latent":
            raw = latents / vae.config.scaling_factor + (vae.config.shift_factor or 0)
            images = torch.pixel_shuffle(vae.decode(raw.to(vae.dtype)).sample, vae_patch(vae))
        images = VaeImageProcessor().postprocess(images, output_type)
        self.maybe_free_model_hooks()
        return ImagePipelineOutput(images)


def caption_template(tokenizer: "Tokenizer") -> "Sequence[str]":
    """The text before a caption, and the text after it."""
    if not tokenizer.chat_template:
        return ["", ""]
    turn = [{"role": "user", "content": "\ue000"}]
    text: Any = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    return text.partition("\ue000")[::2]


def caption_tokens(
    tokenizer: "Tokenizer", template: "Sequence[str]", caption: str, limit: int
) -> tuple[list[int], range]:
    """The ids of a caption inside its template, and the places of the caption's own."""
    head, tail = template
    found = tokenizer(
        head + caption + tail,
        add_special_tokens=not tokenizer.chat_template,
        return_offsets_mapping=True,
        verbose=False,
    )
    spans = enumerate(found.offset_mapping)
    own = [n for n, (a, b) in spans if max(a, len(head)) < min(b, len(head + caption))]
    first = min(own, default=0)
    stop = max(own, default=-1) + 1
    ids = found.input_ids
    words = ids[first:stop]
    if tokenizer.added_tokens_decoder.keys() & words:  # a marker typed in a caption is only text
        words = tokenizer.encode(caption, add_special_tokens=False, split_special_tokens=True)
    words = words[: limit - len(ids) + stop - first]
    # With no template and no caption, there must still be one token to read.
    ids = ids[:first] + words + ids[stop:] or [tokenizer.eos_token_id or 0]
    return ids, range(first, first + len(words))


def caption_batch(
    tokenizer: "Tokenizer",
    template: "Sequence[str]",
    captions: "Sequence[str]",
    limit: int,
    mask_template: bool,
) -> "Batch":
    """Padded ids, and the `places` of the states that the UNet gets, the pooled one first."""
    from torch.nn.utils.rnn import pad_sequence

    rows = []
    kept = []
    for caption in captions:
        row, own = caption_tokens(tokenizer, template, caption, limit)
        rows.append(torch.tensor(row))
        kept.append(torch.tensor([len(row) - 1, *(own if mask_template else range(len(row)))]))
    ids = pad_sequence(rows, batch_first=True, padding_value=-1)
    places = pad_sequence(kept, batch_first=True, padding_value=-1)
    return {"ids": ids.relu(), "real": ids >= 0, "places": places.relu(), "text_mask": places >= 0}


def caption_states(
    model: "PreTrainedModel", tokens: "Batch", layers: int | None, statistics: "Batch"
) -> "Tensor":
    """(captions, 1 + tokens, width) for a `caption_batch` on the model's device."""
    reader = model.get_encoder() if model.config.is_encoder_decoder else model
    found = reader(tokens["ids"], attention_mask=tokens["real"], output_hidden_states=True)
    states = found.hidden_states[layers - 1 if layers else -2].float()
    states = states.take_along_dim(tokens["places"][..., None], 1)
    if statistics:
        kind = torch.arange(states.size(1), device=states.device).clamp_max(1)  # pooled, or a word
        mean, std = (torch.as_tensor(statistics[name]).to(states)[kind] for name in ("mean", "std"))
        states = (states - mean) / std
    return states * tokens["text_mask"][..., None]


def vae_patch(vae: "VAE") -> int:
    """The side of the squares that are folded into channels."""
    return round((vae.config.in_channels / 3) ** 0.5)


def vae_factor(vae: "VAE | None") -> int:
    """The pixels to one latent, along a side."""
    return vae_patch(vae) * 2 ** (len(vae.config.block_out_channels) - 1) if vae else 1
