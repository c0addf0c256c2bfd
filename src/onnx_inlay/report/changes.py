"""What a report says of repairs and rewrites."""

from onnx_inlay.artifact.plan import Plan, Repair, Rewrite


def cure(found: Repair) -> str:
    places = f", in {found.copies} places" if found.copies > 1 else ""
    return f"repaired: {found.cure}{places}"


def repair(found: Repair) -> str:
    return f"{cure(found)}. Before that, {found.fault}"


def rewrites(plan: Plan) -> list[Rewrite]:
    """List those that no repair has told of."""
    faults = {each.fault for each in plan.repairs}
    return [each for each in plan.rewrites if each.why not in faults]


def rewrite(found: Rewrite) -> str:
    return f"{found.rule} ({'exact' if found.exact else 'approximate'})"
