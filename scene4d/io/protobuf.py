"""Protocol buffer classes from a short schema, since Waymo's own package would install TensorFlow."""

from collections.abc import Mapping
from typing import Any

from scene4d.utils.errors import import_extra


def build_message_classes(messages: Mapping[str, str]) -> dict[str, Any]:
    """Return a proto2 class for each message, whose fields are given as `name:number:type`, with `*` for repeated."""
    descriptors = import_extra("google.protobuf.descriptor_pb2", "waymo")
    field_enums = descriptors.FieldDescriptorProto
    schema = descriptors.FileDescriptorProto(name="schema.proto")
    for message_name, fields in messages.items():
        message = schema.message_type.add(name=message_name)
        for declaration in fields.split():
            field_name, number, type_name = declaration.removesuffix("*").split(":")
            label = field_enums.LABEL_REPEATED if declaration.endswith("*") else field_enums.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if type_name in messages:
                field.type_name = type_name
            else:
                field.type = getattr(field_enums, f"TYPE_{type_name.upper()}")
    pool = import_extra("google.protobuf.descriptor_pool", "waymo").DescriptorPool()
    pool.Add(schema)
    message_factory = import_extra("google.protobuf.message_factory", "waymo")
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in messages}
