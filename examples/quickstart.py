import openai

import reknit

reknit.init(service="support")
client = openai.OpenAI()


def cached_status(order: str) -> str:
    return f"As of last night, order {order} was being packed."


@reknit.tool(read_only=True, fallback=cached_status)
def order_status(order: str) -> str:
    return f"Order {order} has shipped."  # your own look-up goes here


with reknit.run("answer") as run:
    prompt = f"Our records say: {order_status('A17')} What is the status of order A17?"
    reply = client.chat.completions.create(model="gpt-4o-mini", messages=[{"role": "user", "content": prompt}])
    answer = reply.choices[0].message.content or ""
    run.score("quality", 1.0 if "A17" in answer else 0.0)
    print(answer)
