"""The `doctor` command's options and printing."""

from imlvit_deploy.cli.console import say, table


def doctor() -> None:
    """Show what is installed and usable, why not, and how to mend it."""
    from imlvit_deploy.commands.doctor import backends, conflicts, extras
    from imlvit_deploy.system.environment import versions

    say(", ".join(f"{name} {version}" for name, version in versions().items()))
    for title, findings in (("Back end, in the order auto tries", backends()), ("Extra", extras())):
        say()
        table(
            (title, "Usable", ""),
            ((subject, "yes" if usable else "no", detail) for subject, usable, detail in findings),
        )
    for conflict in conflicts():
        say(f"\nConflict: {conflict}")
