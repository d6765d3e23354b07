#include "worker/api/grpc/serialization.h"

#include <algorithm>
#include <utility>

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include "kernels/types.h"
#include "worker/base/status.h"

namespace lockstep {

int64_t ParsedBytes(const google::protobuf::Descriptor& type, absl::string_view bytes) {
  using google::protobuf::FieldDescriptor;
  using Wire = google::protobuf::internal::WireFormatLite;
  // An object, its place in a list that doubles, and the same again for our own copy of it.
  constexpr int64_t kFieldBytes = 96;
  constexpr int64_t kListedIdBytes = 3 * sizeof(TokenId);

  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(bytes.data()),
                                               static_cast<int>(bytes.size()));
  int64_t total = 0;
  // What is malformed ends the count, as it will end the parsing.
  while (const uint32_t tag = input.ReadTag()) {
    const FieldDescriptor* field = type.FindFieldByNumber(Wire::GetTagFieldNumber(tag));
    const Wire::WireType wire_type = Wire::GetTagWireType(tag);
    const bool is_id =
        field != nullptr && field->is_packable() && wire_type == Wire::WIRETYPE_VARINT;
    total += is_id ? kListedIdBytes : kFieldBytes;
    if (wire_type == Wire::WIRETYPE_START_GROUP || wire_type == Wire::WIRETYPE_END_GROUP) continue;
    if (wire_type != Wire::WIRETYPE_LENGTH_DELIMITED) {
      if (!Wire::SkipField(&input, tag)) break;
      continue;
    }
    int size = 0;
    if (!input.ReadVarintSizeAsInt(&size)) break;
    const absl::string_view content = bytes.substr(input.CurrentPosition(), size);
    if (field != nullptr && field->message_type() != nullptr) {
      total += ParsedBytes(*field->message_type(), content);
    } else if (field != nullptr && field->is_packable()) {
      total +=
          kListedIdBytes * std::ranges::count_if(content, [](uint8_t byte) { return byte < 0x80; });
    } else {
      total += std::ssize(content);
    }
    if (!input.Skip(size)) break;
  }
  return total;
}

absl::Status Parse(std::string bytes, google::protobuf::Message& message, Charge& charge) {
  // `bytes` go once parsed, and their share then covers the strings that are copied out.
  RETURN_IF_ERROR(charge.Resize(std::ssize(bytes) + ParsedBytes(*message.GetDescriptor(), bytes)));
  if (message.ParseFromString(std::exchange(bytes, {}))) return absl::OkStatus();
  return InvalidArgument("the request is not a valid ", message.GetTypeName(),
                         "; its strings must be UTF-8");
}

absl::Cord Serialize(const google::protobuf::Message& message) {
  return absl::Cord(message.SerializeAsString());
}

}  // namespace lockstep
