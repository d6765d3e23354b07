#include "worker/checkpoint/pytorch/pickle.h"

#include <utility>

#include <absl/strings/str_format.h>

#include "worker/base/quote.h"
#include "worker/base/status.h"
#include "worker/checkpoint/pytorch/little_endian.h"

namespace lockstep::pytorch {
namespace {

// An opcode makes at most one value. A tensor takes about 35.
constexpr int kMaxOpcodes = 2'000'000;
// A string can be used any number of times, at the price of two bytes each.
constexpr size_t kMaxStringBytes = 1024;

// As Python's pickletools names them.
enum Opcode : char {
  kProto = '\x80',
  kFrame = '\x95',
  kStop = '.',
  kMark = '(',
  kNone = 'N',
  kNewTrue = '\x88',
  kNewFalse = '\x89',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kBinInt = 'J',
  kLong1 = '\x8a',
  kShortBinUnicode = '\x8c',
  kBinUnicode = 'X',
  kEmptyTuple = ')',
  kTuple1 = '\x85',
  kTuple2 = '\x86',
  kTuple3 = '\x87',
  kTuple = 't',
  kEmptyList = ']',
  kAppend = 'a',
  kAppends = 'e',
  kEmptyDict = '}',
  kSetItem = 's',
  kSetItems = 'u',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kMemoize = '\x94',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kGlobal = 'c',
  kStackGlobal = '\x93',
  kReduce = 'R',
  kBuild = 'b',
  kBinPersId = 'Q',
};

// clang-format off
constexpr std::pair<char, const char*> kRefusedOpcodes[] = {
    {'0', "POP"}, {'1', "POP_MARK"}, {'2', "DUP"}, {'B', "BINBYTES"}, {'C', "SHORT_BINBYTES"},
    {'F', "FLOAT"}, {'G', "BINFLOAT"}, {'I', "INT"}, {'L', "LONG"}, {'P', "PERSID"},
    {'S', "STRING"}, {'T', "BINSTRING"}, {'U', "SHORT_BINSTRING"}, {'V', "UNICODE"}, {'d', "DICT"},
    {'g', "GET"}, {'i', "INST"}, {'l', "LIST"}, {'o', "OBJ"}, {'p', "PUT"}, {'\x81', "NEWOBJ"},
    {'\x82', "EXT1"}, {'\x83', "EXT2"}, {'\x84', "EXT4"}, {'\x8b', "LONG4"},
    {'\x8d', "BINUNICODE8"}, {'\x8e', "BINBYTES8"}, {'\x8f', "EMPTY_SET"}, {'\x90', "ADDITEMS"},
    {'\x91', "FROZENSET"}, {'\x92', "NEWOBJ_EX"}, {'\x96', "BYTEARRAY8"}, {'\x97', "NEXT_BUFFER"},
    {'\x98', "READONLY_BUFFER"},
};
// clang-format on

absl::Status OverLimit(absl::string_view what, size_t limit, absl::string_view unit) {
  return absl::UnimplementedError(absl::StrCat(what, " is over the limit of ", limit, " ", unit));
}

}  // namespace

PickleReader::PickleReader(std::string bytes, GlobalFilter is_allowed)
    : bytes_(std::move(bytes)), is_allowed_(is_allowed) {}

absl::StatusOr<const Value*> PickleReader::Read() {
  memo_.clear();
  while (true) {
    if (++num_opcodes_ > kMaxOpcodes) return OverLimit("its pickle", kMaxOpcodes, "opcodes");
    ASSIGN_OR_RETURN(const absl::string_view opcode, TakeBytes(1));
    if (opcode[0] == kStop) break;
    RETURN_IF_ERROR(Execute(opcode[0]));
  }
  if (stack_.size() != 1 || !marks_.empty()) return Malformed("stops without a single result");
  return std::exchange(stack_, {}).front();
}

absl::Status PickleReader::Execute(char opcode) {
  switch (opcode) {
    case kProto:
      return TakeBytes(1).status();
    case kFrame:  // Only a hint for buffering.
      return TakeBytes(8).status();
    case kMark:
      marks_.push_back(stack_.size());
      return absl::OkStatus();

    case kNone:
      return Push({.kind = Kind::kNone});
    case kNewTrue:
    case kNewFalse:
      return Push({.kind = Kind::kInteger, .integer = opcode == kNewTrue});
    case kBinInt1:
      return PushInteger(1, /*is_signed=*/false);
    case kBinInt2:
      return PushInteger(2, /*is_signed=*/false);
    case kBinInt:
      return PushInteger(4, /*is_signed=*/true);
    case kLong1: {
      ASSIGN_OR_RETURN(const size_t size, TakeNumber(1));
      return PushInteger(size, /*is_signed=*/true);
    }
    case kShortBinUnicode:
      return PushString(1);
    case kBinUnicode:
      return PushString(4);

    case kEmptyTuple:
      return Push({.kind = Kind::kTuple});
    case kTuple1:
    case kTuple2:
    case kTuple3:
      return PushTuple(Pop(opcode - kTuple1 + 1));
    case kTuple:
      return PushTuple(PopToMark());
    case kEmptyList:
      return Push({.kind = Kind::kList});
    case kAppend:
      return AddItems(Kind::kList, Pop(1));
    case kAppends:
      return AddItems(Kind::kList, PopToMark());
    case kEmptyDict:
      return Push({.kind = Kind::kDict});
    case kSetItem:
      return AddItems(Kind::kDict, Pop(2));
    case kSetItems:
      return AddItems(Kind::kDict, PopToMark());

    case kBinPut:
      return Memoize(TakeNumber(1));
    case kLongBinPut:
      return Memoize(TakeNumber(4));
    case kMemoize:
      return Memoize(memo_.size());
    case kBinGet:
      return Recall(TakeNumber(1));
    case kLongBinGet:
      return Recall(TakeNumber(4));

    case kGlobal: {
      ASSIGN_OR_RETURN(const absl::string_view module, TakeLine());
      ASSIGN_OR_RETURN(const absl::string_view name, TakeLine());
      return PushGlobal(module, name);
    }
    case kStackGlobal: {
      ASSIGN_OR_RETURN(const auto parts, Pop(2));
      return PushGlobal(parts[0]->text, parts[1]->text);
    }
    case kReduce:
      return Reduce();
    case kBuild: {  // Sets an OrderedDict's _metadata, which holds only modules' versions.
      RETURN_IF_ERROR(Pop(1).status());
      ASSIGN_OR_RETURN(const Value* target, Top());
      return target->kind == Kind::kDict ? absl::OkStatus() : Malformed("builds what is no dict");
    }
    case kBinPersId: {
      ASSIGN_OR_RETURN(auto id, Pop(1));
      RETURN_IF_ERROR(Push({.kind = Kind::kPersistentId, .items = std::move(id)}));
      persistent_ids_.push_back(stack_.back());
      return absl::OkStatus();
    }
  }
  for (const auto& [code, name] : kRefusedOpcodes) {
    if (code != opcode) continue;
    return absl::UnimplementedError(
        absl::StrCat("its pickle uses the opcode ", name, ", which a state dict does not need"));
  }
  return Malformed(absl::StrFormat("has the unknown opcode 0x%02x", static_cast<uint8_t>(opcode)));
}

absl::Status PickleReader::Malformed(absl::string_view problem) const {
  return InvalidArgument("its pickle ", problem, ", at byte ", offset_);
}

absl::StatusOr<absl::string_view> PickleReader::TakeBytes(size_t size) {
  if (size > bytes_.size() - offset_) {
    if (bytes_.size() >= kMaxPickleBytes) return OverLimit("its pickle", kMaxPickleBytes, "bytes");
    return InvalidArgument("its pickle is truncated at ", bytes_.size(), " bytes");
  }
  offset_ += size;
  return absl::string_view(bytes_).substr(offset_ - size, size);
}

absl::StatusOr<uint64_t> PickleReader::TakeNumber(size_t size) {
  ASSIGN_OR_RETURN(const absl::string_view bytes, TakeBytes(size));
  return LittleEndian(bytes);
}

absl::StatusOr<absl::string_view> PickleReader::TakeLine() {
  // Without a newline, this asks for more than there is.
  ASSIGN_OR_RETURN(const absl::string_view line, TakeBytes(bytes_.find('\n', offset_) - offset_));
  ++offset_;
  return line;
}

absl::StatusOr<Value*> PickleReader::Top() const {
  if (num_above_mark() == 0) return Malformed("lacks an operand");
  return stack_.back();
}

absl::StatusOr<std::vector<const Value*>> PickleReader::Pop(size_t count) {
  if (num_above_mark() < count) return Malformed("lacks an operand");
  std::vector<const Value*> items(stack_.end() - count, stack_.end());
  stack_.resize(stack_.size() - count);
  return items;
}

absl::StatusOr<std::vector<const Value*>> PickleReader::PopToMark() {
  if (marks_.empty()) return Malformed("lacks a mark");
  const size_t count = num_above_mark();
  marks_.pop_back();
  return Pop(count);
}

absl::Status PickleReader::Push(Value value) {
  stack_.push_back(&values_.emplace_back(std::move(value)));
  return absl::OkStatus();
}

absl::Status PickleReader::PushInteger(size_t size, bool is_signed) {
  ASSIGN_OR_RETURN(const absl::string_view bytes, TakeBytes(size));
  if (size > sizeof(int64_t)) return Push({.kind = Kind::kBigInteger, .text = std::string(bytes)});
  int64_t integer = LittleEndian(bytes);
  if (const int spare_bits = 64 - 8 * size; is_signed && size > 0) {
    integer = integer << spare_bits >> spare_bits;
  }
  return Push({.kind = Kind::kInteger, .integer = integer});
}

absl::Status PickleReader::PushString(size_t length_bytes) {
  ASSIGN_OR_RETURN(const size_t size, TakeNumber(length_bytes));
  ASSIGN_OR_RETURN(const absl::string_view text, TakeBytes(size));
  if (size > kMaxStringBytes) return OverLimit("a string in its pickle", kMaxStringBytes, "bytes");
  return Push({.kind = Kind::kString, .text = std::string(text)});
}

absl::Status PickleReader::PushTuple(absl::StatusOr<std::vector<const Value*>> items) {
  RETURN_IF_ERROR(items.status());
  return Push({.kind = Kind::kTuple, .items = *std::move(items)});
}

absl::Status PickleReader::PushGlobal(absl::string_view module, absl::string_view name) {
  std::string global = absl::StrCat(module, ".", name);
  if (is_allowed_(global)) return Push({.kind = Kind::kGlobal, .text = std::move(global)});
  return absl::UnimplementedError(
      absl::StrCat("its pickle names ", Quoted(global), ", which a state dict does not need"));
}

absl::Status PickleReader::AddItems(Kind container,
                                    absl::StatusOr<std::vector<const Value*>> items) {
  RETURN_IF_ERROR(items.status());
  ASSIGN_OR_RETURN(Value* const target, Top());
  if (target->kind != container || (container == Kind::kDict && items->size() % 2 != 0)) {
    return Malformed("adds items to what cannot take them");
  }
  target->items.insert(target->items.end(), items->begin(), items->end());
  return absl::OkStatus();
}

absl::Status PickleReader::Memoize(absl::StatusOr<uint64_t> index) {
  RETURN_IF_ERROR(index.status());
  ASSIGN_OR_RETURN(memo_[*index], Top());
  return absl::OkStatus();
}

absl::Status PickleReader::Recall(absl::StatusOr<uint64_t> index) {
  RETURN_IF_ERROR(index.status());
  const auto found = memo_.find(*index);
  if (found == memo_.end()) return Malformed("recalls what it never stored");
  stack_.push_back(found->second);
  return absl::OkStatus();
}

absl::Status PickleReader::Reduce() {
  ASSIGN_OR_RETURN(const auto operands, Pop(2));
  const Value& function = *operands[0];
  const Value& arguments = *operands[1];
  if (function.kind != Kind::kGlobal || arguments.kind != Kind::kTuple) {
    return Malformed("makes a call without a function or its arguments");
  }
  if (function.text == "collections.OrderedDict" && arguments.items.empty()) {
    return Push({.kind = Kind::kDict});
  }
  return Push({.kind = Kind::kCall, .text = function.text, .items = {&arguments}});
}

}  // namespace lockstep::pytorch
