"""What a budget reserves for audio and for generated pictures, which cost more than text."""

import base64
import io
import wave

import openai
import pytest
from google.genai import types

import reknit
from tests.providers.drivers import gemini_client


def recording(seconds):
    content = io.BytesIO()
    with wave.open(content, "wb") as sound:
        sound.setparams((1, 1, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(8000 * seconds))
    return content.getvalue()


def tell_openai(cloud, seconds, **options):
    sound = {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(recording(seconds)).decode(), "format": "wav"},
    }
    messages = [{"role": "user", "content": [sound]}]
    with openai.OpenAI(base_url=cloud.url, api_key="none") as client:
        client.chat.completions.create(model="gpt-audio", messages=messages, **{"max_tokens": 100, **options})


def tell_gemini(cloud, seconds, **config):
    sound = types.Part.from_bytes(data=recording(seconds), mime_type="audio/wav")
    with gemini_client(cloud.url) as client:
        client.models.generate_content(
            model="ours", contents=["Hi", sound], config={"max_output_tokens": 100, **config}
        )


@pytest.fixture(autouse=True)
def prices(supervisor, cloud):
    cloud.window = 10**7
    reknit.init(prices={"ours": reknit.Price(input=1, output=2, input_audio=10, output_image=100)})


# Five minutes are 3,000 tokens at $32 a million for OpenAI, and 9,600 for Gemini.
@pytest.mark.parametrize("tell", [tell_openai, tell_gemini])
def test_audio_is_reserved_by_its_length_and_at_its_own_price(cloud, tell):
    with reknit.run("ticket", budget=reknit.Budget(usd=0.09)):
        tell(cloud, 2)
    with pytest.raises(reknit.BudgetExceeded), reknit.run("ticket", budget=reknit.Budget(usd=0.09)):
        tell(cloud, 300)
    assert len(cloud.requests) == 1
    with reknit.run("ticket", budget=reknit.Budget(usd=0.15)):
        tell(cloud, 300)


@pytest.mark.parametrize(
    ("tell", "cap", "media"),
    [
        (tell_openai, {"max_tokens": 2000}, {"modalities": ["text", "audio"]}),
        (tell_gemini, {"max_output_tokens": 2000}, {"response_modalities": ["IMAGE"]}),
    ],
)
def test_an_answer_that_may_be_audio_or_a_picture_is_reserved_at_that_price(cloud, tell, cap, media):
    with reknit.run("ticket", budget=reknit.Budget(usd=0.09)):
        tell(cloud, 1, **cap)
    with pytest.raises(reknit.BudgetExceeded), reknit.run("ticket", budget=reknit.Budget(usd=0.09)):
        tell(cloud, 1, **cap, **media)
