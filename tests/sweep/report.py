"""Puts the results into words."""

import collections

from . import rules


def differences(found):
    """Grouped by name, with the silent ones first. Each detail reads "devctx's, not native's"."""
    lines = []
    for warned, title in ((False, "Silent differences"), (True, "Differences with a warning")):
        grouped = {}
        for each in found:
            if each.warned == warned:
                case = each.call.arguments, each.position, each.details
                grouped.setdefault(each.call.name, {}).setdefault(case, []).append(each.variant)
        lines += [f"{title}:"] if grouped else []
        for name, cases in grouped.items():
            lines.append(name)
            for (arguments, position, details), variants in cases.items():
                lines.append(f"  {arguments} {position} ({'; '.join(variants)})")
                lines += [f"      {detail}" for detail in details]
    return "\n".join(lines)


def classes(verdicts):
    counts = collections.Counter(verdict.kind for verdict in verdicts.values())
    return "\n".join(f"{counts[kind]:6} {kind}: {text}" for kind, text in rules.MEANINGS.items())
