#include "worker/checkpoint/pytorch/state_dict.h"

#include <algorithm>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "worker/base/quote.h"
#include "worker/base/status.h"

namespace lockstep::pytorch {
namespace {

using Kind = Value::Kind;
using Values = std::span<const Value* const>;
using TypeName = std::pair<absl::string_view, absl::string_view>;  // PyTorch's, and ours.

constexpr size_t kMaxEntries = 50'000;

// (tensor, requires_grad, hooks)
constexpr absl::string_view kRebuildParameter = "torch._utils._rebuild_parameter";
// (storage, offset, shape, strides, requires_grad, hooks[, flags])
constexpr absl::string_view kRebuildTensor = "torch._utils._rebuild_tensor_v2";
// The same with a dtype before the flags, for types that came too late to get a class of storage.
constexpr absl::string_view kRebuildTensorAs = "torch._utils._rebuild_tensor_v3";

constexpr TypeName kStorageTypes[] = {
    {"torch.BFloat16Storage", "BF16"},    {"torch.HalfStorage", "F16"},
    {"torch.FloatStorage", "F32"},        {"torch.DoubleStorage", "F64"},
    {"torch.BoolStorage", "BOOL"},        {"torch.ByteStorage", "U8"},
    {"torch.CharStorage", "I8"},          {"torch.ShortStorage", "I16"},
    {"torch.IntStorage", "I32"},          {"torch.LongStorage", "I64"},
    {"torch.ComplexFloatStorage", "C64"}, {"torch.storage.UntypedStorage", "U8"},
};

constexpr TypeName kLateTypes[] = {
    {"torch.float8_e4m3fn", "F8_E4M3"},
    {"torch.float8_e4m3fnuz", "F8_E4M3FNUZ"},
    {"torch.float8_e5m2", "F8_E5M2"},
    {"torch.float8_e5m2fnuz", "F8_E5M2FNUZ"},
    {"torch.float8_e8m0fnu", "F8_E8M0"},
    {"torch.uint16", "U16"},
    {"torch.uint32", "U32"},
    {"torch.uint64", "U64"},
};

std::optional<absl::string_view> FindType(std::span<const TypeName> types, absl::string_view name) {
  const auto found = std::ranges::find(types, name, &TypeName::first);
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

// Of a tuple; anything else has none.
Values Items(const Value& value) { return value.kind == Kind::kTuple ? value.items : Values(); }

bool IsCount(const Value* value) { return value->kind == Kind::kInteger && value->integer >= 0; }

std::optional<std::vector<int64_t>> ParseCounts(const Value& tuple) {
  if (tuple.kind != Kind::kTuple || tuple.items.size() > kMaxDimensions) return std::nullopt;
  std::vector<int64_t> counts;
  for (const Value* item : tuple.items) {
    if (!IsCount(item)) return std::nullopt;
    counts.push_back(item->integer);
  }
  return counts;
}

// Sets where `tensor` lies, given that it starts `first` elements into `storage`.
absl::Status Place(StoredTensor& tensor, int64_t first, Interval storage, int64_t file_bytes) {
  std::vector<int64_t> strides = std::exchange(tensor.strides, {});
  tensor.file_offset = storage.begin;
  if (std::ranges::count(tensor.shape, 0) > 0) return absl::OkStatus();

  // The divisions keep every product below the size of the file.
  const int64_t capacity = storage.size() / tensor.element_bytes();
  int64_t num_elements = 1;
  int64_t last = first;
  bool is_dense = true;
  for (size_t axis = tensor.shape.size(); axis-- > 0 && last < capacity;) {
    const int64_t extent = tensor.shape[axis];
    if (extent == 1) {
      strides[axis] = 0;  // It may be anything.
      continue;
    }
    // With a stride of 0, a few bytes could pass for any number.
    if (extent > file_bytes / tensor.element_bytes() / num_elements) {
      return InvalidArgument("has shape ", FormatShape(tensor.shape), ", more than the file holds");
    }
    is_dense &= strides[axis] == num_elements;
    num_elements *= extent;
    last += strides[axis] > capacity / (extent - 1) ? capacity : strides[axis] * (extent - 1);
  }
  if (last >= capacity) return InvalidArgument("reaches past the end of its storage");
  tensor.file_offset += first * tensor.element_bytes();
  tensor.num_bytes = num_elements * tensor.element_bytes();
  if (!is_dense) tensor.strides = std::move(strides);
  return absl::OkStatus();
}

absl::StatusOr<StoredTensor> ParseTensor(const Value* call, const StoragePlaces& places,
                                         int64_t file_bytes) {
  if (call->text == kRebuildParameter && !Items(*call->items[0]).empty()) {
    call = Items(*call->items[0]).front();
  }
  const bool has_dtype = call->text == kRebuildTensorAs;
  if (call->kind != Kind::kCall || (call->text != kRebuildTensor && !has_dtype)) {
    return InvalidArgument("is not built as a tensor is");
  }
  const Values arguments = Items(*call->items[0]);
  const size_t num_required = has_dtype ? 7 : 6;
  if (arguments.size() < num_required) return InvalidArgument("is built from too few arguments");
  if (arguments.size() > num_required && !arguments[num_required]->items.empty()) {
    return absl::UnimplementedError("is a negated or conjugated view");
  }

  if (arguments[0]->kind != Kind::kPersistentId) return InvalidArgument("has no storage");
  ASSIGN_OR_RETURN(const Storage storage, ParseStorage(*arguments[0]));
  const auto place = places.find(storage.key);
  if (place == places.end() || place->second.size() != storage.num_bytes) {
    return InvalidArgument("needs ", storage.num_bytes, " bytes of storage ", Quoted(storage.key),
                           ", which is missing or of another size");
  }
  const auto dtype = has_dtype ? FindType(kLateTypes, arguments[6]->text) : storage.dtype;
  auto shape = ParseCounts(*arguments[2]);
  auto strides = ParseCounts(*arguments[3]);
  if (!dtype || !IsCount(arguments[1]) || !shape || !strides || shape->size() != strides->size()) {
    return InvalidArgument("lacks a valid dtype, offset, shape or strides");
  }
  StoredTensor tensor = {
      .dtype = std::string(*dtype), .shape = *std::move(shape), .strides = *std::move(strides)};
  RETURN_IF_ERROR(Place(tensor, arguments[1]->integer, place->second, file_bytes));
  return tensor;
}

}  // namespace

bool IsStateDictGlobal(absl::string_view name) {
  return name == "collections.OrderedDict" || name == kRebuildParameter || name == kRebuildTensor ||
         name == kRebuildTensorAs || FindType(kStorageTypes, name) || FindType(kLateTypes, name);
}

absl::StatusOr<Storage> ParseStorage(const Value& persistent_id) {
  // ("storage", type, key, device, elements), and in the legacy container a None.
  const Values id = Items(*persistent_id.items[0]);
  const bool has_form = (id.size() == 5 || (id.size() == 6 && id[5]->kind == Kind::kNone)) &&
                        id[0]->text == "storage" && id[2]->kind == Kind::kString && IsCount(id[4]);
  const auto dtype = has_form ? FindType(kStorageTypes, id[1]->text) : std::nullopt;
  int64_t num_bytes = 0;
  if (!dtype || __builtin_mul_overflow(id[4]->integer, *ElementBits(*dtype) / 8, &num_bytes)) {
    return InvalidArgument("a storage lacks a valid type, key or size");
  }
  return Storage{id[2]->text, *dtype, id[4]->integer, num_bytes};
}

absl::StatusOr<TensorFile::Tensors> ParseStateDict(const Value& dict, const StoragePlaces& places,
                                                   int64_t file_bytes) {
  if (dict.kind != Kind::kDict) return absl::UnimplementedError("what it holds is not a dict");
  if (dict.items.size() / 2 > kMaxEntries) {
    return absl::UnimplementedError(
        absl::StrCat("its dict is over the limit of ", kMaxEntries, " entries"));
  }
  TensorFile::Tensors tensors;
  for (size_t i = 0; i < dict.items.size(); i += 2) {
    const Value& key = *dict.items[i];
    const Value* value = dict.items[i + 1];
    if (key.kind != Kind::kString || value->kind != Kind::kCall) continue;
    absl::StatusOr<StoredTensor> tensor = ParseTensor(value, places, file_bytes);
    if (!tensor.ok()) {
      return absl::Status(tensor.status().code(), absl::StrCat("tensor ", Quoted(key.text), " ",
                                                               tensor.status().message()));
    }
    if (!tensors.emplace(key.text, *std::move(tensor)).second) {
      return InvalidArgument("tensor ", Quoted(key.text), " is listed twice");
    }
  }
  if (tensors.empty() && !places.empty()) {
    return absl::UnimplementedError("its tensors are nested, as in a training checkpoint");
  }
  return tensors;
}

}  // namespace lockstep::pytorch
