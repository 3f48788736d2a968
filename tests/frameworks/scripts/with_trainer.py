"""transformers' Trainer."""

import gc
import random
import weakref

import torch
import torch.nn.functional as F
import transformers
from frameworks.tiny import llama, t5, texts, tokenised, tokenizer
from harness import QUIET, case, logs_of, main, saved


def arguments(kind=transformers.TrainingArguments, **settings):
    return kind("output", **QUIET | settings)


def collator():
    return transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)


def accuracy(prediction):
    labels = prediction.label_ids
    return {"accuracy": (prediction.predictions.argmax(-1) == labels).mean(), "rows": len(labels)}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


@case
def accumulation_evaluation_and_the_best_model():
    """The ranks have other lengths, and the last batch is short."""
    settings = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    settings |= {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    settings |= {"save_total_limit": 2, "load_best_model_at_end": True, "greater_is_better": True}
    data = {"train_dataset": tokenised(11), "eval_dataset": tokenised(7, 1), "data_collator": collator()}
    trainer = transformers.Trainer(llama(), arguments(**settings), **data, compute_metrics=accuracy)
    trainer.train()
    trainer.save_model("final")
    return logs_of(trainer)


@case
def streams_and_a_callback_on_rank_0():
    seen = []

    class Watching(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            if state.is_world_process_zero:
                seen.append(model.lm_head.weight.grad.norm())

        def on_step_end(self, args, state, control, model, **_):
            if state.is_world_process_zero:
                seen.append(model.generate(torch.tensor([[3, 4]]), max_new_tokens=3, do_sample=True))

    args = arguments(max_steps=3, accelerator_config={"dispatch_batches": False})
    data = Stream(tokenised(12)), Stream(tokenised(9, 1))
    trainer = transformers.Trainer(llama(), args, collator(), *data, compute_metrics=accuracy, callbacks=[Watching()])
    trainer.train()
    trainer.evaluate()
    return logs_of(trainer) | {"seen": seen}


@case
def an_own_loss_and_resuming_with_a_random_collator():
    class Weighted(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            logits = model(**inputs).logits
            return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:]) * (1 + self.state.global_step)

    def shortening(samples):
        return collator()([{"input_ids": sample["input_ids"][random.randrange(2) :]} for sample in samples])

    for checkpoint in (None, "output/checkpoint-2"):
        args = arguments(max_steps=4, save_strategy="steps", save_steps=2)
        trainer = Weighted(llama(), args, shortening, tokenised(14))
        trainer.train(checkpoint)
        trainer.accelerator.wait_for_everyone()
    return logs_of(trainer)


@case
def seq2seq_with_generation():
    data = [sample | {"labels": sample["input_ids"][1:]} for sample in tokenised(9)]
    args = arguments(transformers.Seq2SeqTrainingArguments, max_steps=2, predict_with_generate=True)
    trainer = transformers.Seq2SeqTrainer(t5(), args, transformers.DataCollatorForSeq2Seq(tokenizer()), data)
    trainer.train()
    predictions = trainer.predict(data, max_new_tokens=4).predictions
    return logs_of(trainer) | {"predictions": torch.as_tensor(predictions)}


@case
def a_new_model_for_each_run():
    made = []

    def make():
        made.append(weakref.ref(model := llama()))
        return model

    trainer = transformers.Trainer(None, arguments(max_steps=2), collator(), tokenised(8), model_init=make)
    for _ in range(3):
        trainer.train()
    gc.collect()
    return logs_of(trainer) | {"alive": [reference() is not None for reference in made]}


@case
def sentence_transformers():
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses, modules

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    folder = saved(transformers.BertModel(transformers.BertConfig(vocab_size=24, **sizes)), "bert")
    data = datasets.Dataset.from_dict({"anchor": texts(10), "positive": texts(11, 1)[1:]})
    for checkpoint in (None, "output/checkpoint-2"):
        model = st.SentenceTransformer(modules=[modules.Transformer(folder), modules.Pooling(16)], device="cpu")
        args = arguments(st.SentenceTransformerTrainingArguments, max_steps=3, save_strategy="steps", save_steps=2)
        trainer = st.SentenceTransformerTrainer(model, args, data, loss=losses.MultipleNegativesRankingLoss(model))
        trainer.train(checkpoint)
        trainer.accelerator.wait_for_everyone()
    return logs_of(trainer) | {"embeddings": model.encode(texts(3), convert_to_tensor=True)}


main()
