"""Loops on Accelerate, and diffusers' way of saving in them."""

import os

import accelerate
import torch
import torch.nn.functional as F
import transformers
from frameworks.tiny import llama, texts, tokenizer
from harness import case, described, main
from torch.utils.data import DataLoader


def collate(samples):
    return dict(tokenizer()(samples, padding=True, return_tensors="pt", return_token_type_ids=False))


def adam(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)


@case
def accumulation_clipping_and_saved_state():
    """The loss reads only the last position, which is another on each rank."""
    seen = []
    for resumes in (False, True):
        accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), llama()
        loader = DataLoader(texts(15), 2, collate_fn=collate)
        model, optimizer, loader = accelerator.prepare(model, adam(model), loader)
        if resumes:
            accelerator.load_state("state")
        for batch in loader:
            with accelerator.accumulate(model):
                logits = model(**batch, logits_to_keep=1).logits
                loss = F.cross_entropy(logits[:, -1], batch["input_ids"][:, 0])
                loss.backward() if resumes else accelerator.backward(loss)
                if accelerator.sync_gradients:
                    seen.append(accelerator.clip_grad_norm_(model.parameters(), 0.5))
                optimizer.step()
                optimizer.zero_grad()
            seen.append(accelerator.gather_for_metrics(logits.detach()))
        accelerator.save_state("state")
        accelerator.wait_for_everyone()
    accelerator.save_model(model, "model")
    accelerator.unwrap_model(model).save_pretrained("pretrained", is_main_process=accelerator.is_main_process)
    return {"seen": seen, "weights": accelerator.get_state_dict(model), **described(model)}


@case
def pairs_within_a_rank_and_numbered_checkpoints():
    project = accelerate.utils.ProjectConfiguration("project", automatic_checkpoint_naming=True, total_limit=2)
    accelerator = accelerate.Accelerator(cpu=True, project_config=project)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 24, "eos_token_id": 2, "bos_token_id": 0}
    config = transformers.CLIPConfig(text_config=text, vision_config=sizes | {"image_size": 4, "patch_size": 2})
    model = transformers.CLIPModel(config)
    (model, optimizer), losses = accelerator.prepare(model, adam(model)), []
    torch.manual_seed(rank := accelerator.process_index)
    for _ in range(3):
        outputs = model(torch.randint(24, (3 + rank, 5)), torch.randn(3 + rank, 3, 4, 4), return_loss=True)
        accelerator.backward(outputs.loss)
        optimizer.step()
        optimizer.zero_grad()
        losses += [outputs.loss, outputs.logits_per_image]
        accelerator.save_state()
        accelerator.wait_for_everyone()
    accelerator.load_state()
    return {"losses": losses, "weights": model.state_dict(), **described(model)}


@case
def diffusers():
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
    from diffusers.training_utils import EMAModel

    def save(models, weights, folder):
        if accelerator.is_main_process:
            average.save_pretrained(os.path.join(folder, "unet_ema"))
            models[0].save_pretrained(os.path.join(folder, "unet"))
            weights.pop()

    def load(models, folder):
        average.load_state_dict(EMAModel.from_pretrained(os.path.join(folder, "unet_ema"), UNet2DModel).state_dict())
        models.pop().load_state_dict(UNet2DModel.from_pretrained(folder, subfolder="unet").state_dict())

    scheduler, losses = DDPMScheduler(10), []
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
    for resumes in (False, True):
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.register_save_state_pre_hook(save)
        accelerator.register_load_state_pre_hook(load)
        model = UNet2DModel(4, block_out_channels=[8], norm_num_groups=2, attention_head_dim=4, **blocks)
        average = EMAModel(model.parameters(), model_cls=UNet2DModel, model_config=model.config)
        model, optimizer = accelerator.prepare(model, adam(model))
        torch.manual_seed(accelerator.process_index)
        if resumes:
            accelerator.load_state("checkpoint-2")
        for _ in range(2):
            (images, noise), times = torch.randn(2, 2, 3, 4, 4), torch.randint(10, (2,))
            losses.append(F.mse_loss(model(scheduler.add_noise(images, noise, times), times).sample, noise))
            accelerator.backward(losses[-1])
            optimizer.step()
            optimizer.zero_grad()
            average.step(model.parameters())
        if accelerator.is_main_process:
            accelerator.save_state(f"checkpoint-{len(losses)}")
            average.store((unet := accelerator.unwrap_model(model)).parameters())
            average.copy_to(unet.parameters())
            pipeline = DDPMPipeline(unet, scheduler)
            samples = pipeline(generator=torch.Generator().manual_seed(0), num_inference_steps=2, output_type="np")
            pipeline.save_pretrained("pipeline")
            torch.save(torch.as_tensor(samples.images), "samples.pt")
            average.restore(unet.parameters())
        accelerator.wait_for_everyone()
    return {"losses": losses, "weights": model.state_dict(), **described(model)}


main()
