"""Upload a saved model, its tokenizer and its model card to the Hub. Checkpoints are not uploaded."""

from argparse import ArgumentParser

lazy from ..publishing.push import push_directory


def run_command(argv: list[str]) -> None:
    """Run `hf-syntax push` with the arguments in `argv`, and print the URL of the commit."""
    parser = ArgumentParser("hf-syntax push", description=__doc__)
    parser.add_argument("directory", help="model directory")
    parser.add_argument("repo_id", help="Hub repository id, such as your-name/bert-syntax")
    parser.add_argument(
        "--private",
        action="store_true",
        default=None,
        help="create a private repository; fails if the repository exists and is public",
    )
    parser.add_argument("--revision", help="branch to push to (default: main)")
    parser.add_argument(
        "--commit_message", default="Upload model", help="commit message (default: %(default)s)"
    )
    args = parser.parse_args(argv)

    print(push_directory(**vars(args)).commit_url)
