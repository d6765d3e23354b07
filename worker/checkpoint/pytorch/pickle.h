// Python's pickles, as data. A pickle is a program, which builds its result by calling whatever it
// names. Here a call is only written down, as a name and its arguments, so there is nothing that a
// file could make us run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

namespace lockstep::pytorch {

inline constexpr size_t kMaxPickleBytes = 16 << 20;

// Values may be shared, and may contain themselves: look only as deep as the expected form goes.
struct Value {
  enum class Kind {
    kNone,
    kInteger,       // `integer`, which for a bool is 0 or 1.
    kBigInteger,    // `text` is its bytes.
    kString,        // `text`
    kGlobal,        // `text` is "module.name".
    kTuple,         // `items`
    kList,          // `items`
    kDict,          // `items` are key, value, key, value... Also an OrderedDict.
    kCall,          // `text` names the function; the one item is the tuple of its arguments.
    kPersistentId,  // The one item identifies an object that is stored outside the pickle.
  };

  Kind kind;
  int64_t integer = 0;
  std::string text;
  std::vector<const Value*> items;
};

// Reads pickles that lie end to end, with the opcodes that torch.save uses for a state dict, at
// protocols 2 to 5. Another opcode or global is Unimplemented, and damage is an InvalidArgument;
// either message continues a sentence about the file. Time and memory are bounded, and nothing
// recurses.
class PickleReader {
 public:
  using GlobalFilter = bool (*)(absl::string_view name);

  // `bytes` need go no further than kMaxPickleBytes.
  PickleReader(std::string bytes, GlobalFilter is_allowed);

  // The next pickle's result, which lives as long as this reader.
  absl::StatusOr<const Value*> Read();

  size_t offset() const { return offset_; }  // Where the last pickle ended.
  const std::vector<const Value*>& persistent_ids() const { return persistent_ids_; }

 private:
  using Kind = Value::Kind;

  absl::Status Execute(char opcode);
  absl::Status Malformed(absl::string_view problem) const;

  absl::StatusOr<absl::string_view> TakeBytes(size_t size);
  absl::StatusOr<uint64_t> TakeNumber(size_t size);
  absl::StatusOr<absl::string_view> TakeLine();

  size_t num_above_mark() const { return stack_.size() - (marks_.empty() ? 0 : marks_.back()); }
  absl::StatusOr<Value*> Top() const;
  absl::StatusOr<std::vector<const Value*>> Pop(size_t count);
  absl::StatusOr<std::vector<const Value*>> PopToMark();

  absl::Status Push(Value value);
  absl::Status PushInteger(size_t size, bool is_signed);
  absl::Status PushString(size_t length_bytes);
  absl::Status PushTuple(absl::StatusOr<std::vector<const Value*>> items);
  absl::Status PushGlobal(absl::string_view module, absl::string_view name);
  absl::Status AddItems(Kind container, absl::StatusOr<std::vector<const Value*>> items);
  absl::Status Memoize(absl::StatusOr<uint64_t> index);
  absl::Status Recall(absl::StatusOr<uint64_t> index);
  absl::Status Reduce();

  const std::string bytes_;
  const GlobalFilter is_allowed_;
  size_t offset_ = 0;
  int num_opcodes_ = 0;
  std::deque<Value> values_;
  std::vector<const Value*> persistent_ids_;

  std::vector<Value*> stack_;
  std::vector<size_t> marks_;  // Heights of the stack.
  absl::flat_hash_map<uint64_t, Value*> memo_;
};

}  // namespace lockstep::pytorch
