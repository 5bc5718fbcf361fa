"""A partial reward, so that there is something to learn from before any reply is exactly right."""


def names_the_city(completions: list[str], answer: list[str], origin: list[str]) -> list[float]:
    """0 unless a reply names the right city and not the other. Then the share of the reply that the name takes."""
    return [
        len(city) / len(reply.strip()) if city in reply and other not in reply else 0.0
        for reply, city, other in zip(completions, answer, origin, strict=True)
    ]
