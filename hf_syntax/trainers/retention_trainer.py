"""A `Trainer` that learns a new task without forgetting an old one."""

from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Sampler

from .callbacks import SamplerEpochCallback
from .retention_arguments import RetentionArguments
from .retention_mixin import RetentionMixin


class RetentionTrainer(RetentionMixin):
    """`Trainer` with `RetentionMixin`. It learns a new task and retains old ones, by `args.retention`.

    Args:
        model: Any model that `Trainer` accepts.
        args: A `RetentionArguments`.
        *trainer_args: Passed to `Trainer`.
        batch_sampler: Yields the example indices of each training batch, and has a `set_epoch` method. By
            default batches have a fixed size.
        **trainer_kwargs: `replay_dataset`, `replay_collator` and `replay_loss`, as for `RetentionMixin`, and
            the arguments of `Trainer`.

    Examples:
        >>> from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling
        >>> from hf_syntax import RetentionArguments, RetentionTrainer
        >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
        >>> trainer = RetentionTrainer(
        ...     AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"),
        ...     RetentionArguments("runs/gpt2", retention="pcgrad", max_steps=2),
        ...     data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        ...     train_dataset=[tokenizer("Text of the new domain.")],
        ...     replay_dataset=[tokenizer("Text that the model must not forget.")],
        ... )
        >>> output = trainer.train()  # doctest: +ELLIPSIS
        {...
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        args: RetentionArguments | None = None,
        *trainer_args: Any,
        batch_sampler: Sampler[list[int]] | None = None,
        **trainer_kwargs: Any,
    ) -> None:
        args = RetentionArguments() if args is None else args
        if not isinstance(args, RetentionArguments):
            raise TypeError(
                f"`args` must be a RetentionArguments, not {type(args).__name__}; add RetentionMixin to the"
                " trainer that takes those"
            )
        super().__init__(model, args, *trainer_args, **trainer_kwargs)
        self.batch_sampler = batch_sampler
        if batch_sampler is not None:
            self.add_callback(SamplerEpochCallback(batch_sampler))

    def get_train_dataloader(self) -> DataLoader[Any]:
        """As in `RetentionMixin`, but with the `batch_sampler` if there is one."""
        if self.batch_sampler is None:
            return super().get_train_dataloader()
        dataloader = DataLoader(
            self.train_dataset,
            batch_sampler=self.batch_sampler,
            collate_fn=self.data_collator,
            num_workers=self.args.dataloader_num_workers,
        )
        return self._keep_batches_on_host(self.accelerator.prepare(dataloader))
