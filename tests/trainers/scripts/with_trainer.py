"""An ordinary script for Hugging Face's Trainer. It knows nothing of the provider but its results folder."""

import os

import torch
from shared import FOLD, STEPS, note_step, show_weights
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class NoteSteps(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        note_step(state.global_step, args.process_index)
        if str(state.global_step) == os.environ.get("NAN_AT"):
            model.classifier.weight.data.fill_(torch.nan)


torch.manual_seed(0)
rows = [{"input_ids": row, "labels": int(row[0] % 2)} for row in torch.randint(5, 50, (240, 8)).roll(40 * FOLD, 0)]
config = BertConfig(vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
model = BertForSequenceClassification(config)
arguments = TrainingArguments(
    output_dir=os.environ.get("OUTPUT", os.environ["TAO_RESULTS_ROOT"] + "/out"),
    max_steps=STEPS,
    per_device_train_batch_size=4,
    learning_rate=5e-3,
    logging_steps=5,
    eval_strategy="steps",
    eval_steps=20,
    save_steps=20,
    save_total_limit=2,
    load_best_model_at_end="KEEPS_LAST" not in os.environ,
    use_cpu=True,
    ddp_backend="gloo" if "RANK" in os.environ else None,
    report_to=[],
)
trainer = Trainer(model, arguments, train_dataset=rows[:200], eval_dataset=rows[200:], callbacks=[NoteSteps()])
trainer.train(get_last_checkpoint(arguments.output_dir) if "RESUMES" in os.environ else None)
show_weights(model, arguments.world_size)
