"""A reader for each kind of file. To add one, write a `FileReader` here and list it."""

from typing import Final

from reknit.evidence.files.base import FileReader
from reknit.evidence.files.readers.claude_code import ClaudeCode
from reknit.evidence.files.readers.codex import Codex
from reknit.evidence.files.readers.gemini_cli import GeminiCli
from reknit.evidence.files.readers.jaeger import Jaeger
from reknit.evidence.files.readers.js_sdk import JsSdk
from reknit.evidence.files.readers.langfuse import Langfuse
from reknit.evidence.files.readers.langsmith import LangSmith
from reknit.evidence.files.readers.litellm import LiteLlmLog
from reknit.evidence.files.readers.mini_swe_agent import MiniSweAgent
from reknit.evidence.files.readers.openhands import OpenHands
from reknit.evidence.files.readers.otlp import Otlp
from reknit.evidence.files.readers.phoenix import Phoenix
from reknit.evidence.files.readers.python_sdk import PythonSdk
from reknit.evidence.files.readers.request_log import RequestLog
from reknit.evidence.files.readers.signoz import SigNozExport
from reknit.evidence.files.readers.swe_agent import SweAgent
from reknit.evidence.files.readers.transcript import Transcript
from reknit.evidence.files.readers.zipkin import Zipkin

# The first that claims a document reads it, so a format comes before any more general one that it resembles.
READERS: Final[tuple[type[FileReader], ...]] = (
    *(Otlp, Jaeger, Langfuse, LangSmith, Phoenix, SigNozExport, PythonSdk, Zipkin, JsSdk),
    *(GeminiCli, ClaudeCode, Codex, MiniSweAgent, SweAgent, OpenHands),
    *(LiteLlmLog, RequestLog, Transcript),
)
