def figure(value: float | None, digits: int) -> str:
    return "none" if value is None else f"{value:.{digits}f}"
