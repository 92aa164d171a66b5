"""A stand-in for the shop's order system."""


def cancel_order(order_id, case):
    if order_id != case["order"]:
        raise LookupError(f"There is no order {order_id}.")
    if not case["status"].startswith("Not yet shipped"):
        raise ValueError("The order has shipped, and cannot be cancelled.")
    return {"order_id": order_id, "cancelled": True}
