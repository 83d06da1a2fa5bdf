"""Amazon Bedrock's runtime, through boto3 and aiobotocore."""

from typing import Final

from reknit.integrations.patching import Patch, PatchTarget

PATCH: Final = Patch(
    "bedrock",
    (
        PatchTarget("botocore.client", "bedrock.requests", "botocore", ("1",)),
        PatchTarget("aiobotocore.client", "bedrock.requests", "aiobotocore", ("3",)),
    ),
    when_off="calls that boto3 and aiobotocore make to Bedrock are not guarded, and their cost is unknown",
)
PATCHES: Final = (PATCH,)
