"""Cases for `mkd eval --tools`, as JSONL on stdout. They are model-labelled."""

import json
from collections.abc import Iterator

TEXT, WHOLE, NUMBER = ({"type": kind} for kind in ("string", "integer", "number"))


def tool(name: str, description: str, **properties: dict) -> dict:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    parameters["additionalProperties"] = False
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def one_of(*values: str) -> dict:
    return {"type": "string", "enum": list(values)}


WEATHER = tool("get_weather", "The weather in a city.", city=TEXT, unit=one_of("celsius", "fahrenheit"))
CONVERT = tool(
    "convert_money", "Convert between ISO currency codes.", amount=NUMBER, source=TEXT, target=TEXT
)
BOOK = tool(
    "book_table", "Book a restaurant table.", restaurant=TEXT, people=WHOLE, outside={"type": "boolean"}
)
TIMER = tool("set_timer", "Start a timer.", minutes=WHOLE, label=TEXT)
SUMMARY = tool(
    "summarise",
    "A statistic of numbers.",
    values={"type": "array", "items": NUMBER},
    statistic=one_of("mean", "median", "max"),
)
POINT = {"type": "object", "properties": {"x": WHOLE, "y": WHOLE}, "required": ["x", "y"]}
MOVE = tool("move_robot", "Move the robot to a point.", to=POINT, speed=one_of("slow", "fast"))

# Each question, with its arguments in the tool's order.
QUESTIONS = {
    "get_weather": [
        ("What is the weather in Oslo, in celsius?", "Oslo", "celsius"),
        ("How warm is Denver right now? I think in fahrenheit.", "Denver", "fahrenheit"),
        ("Do I need a coat in Nairobi today? Use celsius.", "Nairobi", "celsius"),
        ("Fahrenheit, please: the weather for Lima.", "Lima", "fahrenheit"),
        ("I land in Hanoi in an hour. What is it like there, in celsius?", "Hanoi", "celsius"),
        ("Not Paris but Lyon: its weather in celsius.", "Lyon", "celsius"),
        ("Wie ist das Wetter in Bremen, in Celsius?", "Bremen", "celsius"),
        ("Check Boston's temperature in degrees F.", "Boston", "fahrenheit"),
    ],
    "convert_money": [
        ("Convert 250 USD to EUR.", 250, "USD", "EUR"),
        ("How many JPY is 19.99 GBP?", 19.99, "GBP", "JPY"),
        ("I have forty CHF. What is that in CAD?", 40, "CHF", "CAD"),
        ("Change 1,200 euros into US dollars.", 1200, "EUR", "USD"),
        ("What do I get in INR for 0.5 AUD?", 0.5, "AUD", "INR"),
        ("The bill is 87.30 SEK and my card is in NOK. Convert it.", 87.3, "SEK", "NOK"),
        ("Two thousand MXN in BRL, please.", 2000, "MXN", "BRL"),
        ("Express 15 British pounds in Japanese yen.", 15, "GBP", "JPY"),
    ],
    "book_table": [
        ("Book a table outside for 4 at Saffron.", "Saffron", 4, True),
        ("Reserve Marlow for two people, indoors.", "Marlow", 2, False),
        ("Six of us want to eat outside at Tiller. Book it.", "Tiller", 6, True),
        ("A table inside at Juniper, just for me.", "Juniper", 1, False),
        ("Get me and my two sisters a table at Okra, outdoors.", "Okra", 3, True),
        ("Book Anchor for a party of twelve. Not outside, it will rain.", "Anchor", 12, False),
        ("We are 5, and would like the terrace at Basil.", "Basil", 5, True),
        ("Please book an indoor table for 8 at Ember.", "Ember", 8, False),
    ],
    "set_timer": [
        ("Set a timer for 12 minutes, labelled pasta.", 12, "pasta"),
        ("Start a timer called tea for three minutes.", 3, "tea"),
        ("Half an hour on the clock, with the label laundry.", 30, "laundry"),
        ("Time two hours, and label it parking.", 120, "parking"),
        ("I need a 45 minute timer named bread.", 45, "bread"),
        ("Label: nap. Length: twenty minutes. Start the timer.", 20, "nap"),
        ("A quarter of an hour, please, with the label break.", 15, "break"),
        ("Set a timer named eggs for 7 minutes.", 7, "eggs"),
    ],
    "summarise": [
        ("Use the tool to get the mean of 3, 8 and 13.", [3, 8, 13], "mean"),
        ("Find the median of 9, 1, 4, 7, 2.", [9, 1, 4, 7, 2], "median"),
        ("Compute the max of 0.5, 2.25 and 1.75.", [0.5, 2.25, 1.75], "max"),
        ("My scores were 71, 88, 64 and 93. Compute their mean.", [71, 88, 64, 93], "mean"),
        ("Get the largest of -4, -11 and -2.", [-4, -11, -2], "max"),
        (
            "Summarise 1040, 998, 1103, 1007, 1250, 987 by the median.",
            [1040, 998, 1103, 1007, 1250, 987],
            "median",
        ),
        ("Compute the average of ten, twenty and sixty.", [10, 20, 60], "mean"),
        ("Readings: 36.6, 37.1, 38.4. Compute the maximum.", [36.6, 37.1, 38.4], "max"),
    ],
    "move_robot": [
        ("Move the robot slowly to x=3, y=7.", {"x": 3, "y": 7}, "slow"),
        ("Send the robot to (10, 2), fast.", {"x": 10, "y": 2}, "fast"),
        ("Bring the robot back to the origin, slowly.", {"x": 0, "y": 0}, "slow"),
        ("Quickly move the robot to y=5, x=-1.", {"x": -1, "y": 5}, "fast"),
        ("The robot should go to (42, 42) at slow speed.", {"x": 42, "y": 42}, "slow"),
        ("Drive the robot fast to x 8 and y 15.", {"x": 8, "y": 15}, "fast"),
        ("Have the robot creep to the point (6, -9).", {"x": 6, "y": -9}, "slow"),
        ("Rush the robot to (100, 250).", {"x": 100, "y": 250}, "fast"),
    ],
}


def cases() -> Iterator[dict]:
    for tools in ([WEATHER, CONVERT, BOOK], [TIMER, SUMMARY, MOVE]):
        for function in (one["function"] for one in tools):
            for question, *values in QUESTIONS[function["name"]]:
                arguments = dict(zip(function["parameters"]["properties"], values, strict=True))
                expected = [{"name": function["name"], "arguments": arguments}]
                yield {"prompt": question, "tools": tools, "expected": expected, "max_tokens": 128}


if __name__ == "__main__":
    print("\n".join(map(json.dumps, cases())))
