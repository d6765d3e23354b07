#include "worker/base/json.h"

#include <utility>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <nlohmann/json.hpp>

#include "worker/base/file.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

absl::Status SyntaxError(absl::string_view source, const Json::exception& error) {
  constexpr size_t kMaxReasonBytes = 300;       // It quotes the token at fault, however long.
  const absl::string_view what = error.what();  // "[json.exception.NAME] reason"
  return InvalidArgument(source,
                         " is not valid JSON:", what.substr(what.find(']') + 1, kMaxReasonBytes));
}

// Receives the parser's events. An object is built only once all its members are known: adding them
// one by one would search its keys each time, and copy its values each time it grew.
class BoundedBuilder {
 public:
  BoundedBuilder(absl::string_view source, MemoryGauge& gauge) : source_(source), gauge_(gauge) {}

  absl::StatusOr<Json> Take() {
    RETURN_IF_ERROR(error_);
    return std::move(open_.front().values.front());
  }

  // NOLINTBEGIN(readability-identifier-naming): the parser chooses these.
  bool null() { return Add(nullptr); }
  bool boolean(bool value) { return Add(value); }
  bool number_integer(int64_t value) { return Add(value); }
  bool number_unsigned(uint64_t value) { return Add(value); }
  bool number_float(double value, const std::string& /*text*/) { return Add(value); }
  bool binary(Json::binary_t& value) { return Add(value); }

  bool string(std::string& value) {
    gauge_.Grow(kAllocationBytes + value.size());
    return Add(value);
  }

  bool key(std::string& name) {
    gauge_.Grow(kMemberBytes + name.size());
    open_.back().keys.push_back(name);
    return true;
  }

  bool start_object(size_t /*size*/) { return Open(); }
  bool start_array(size_t /*size*/) { return Open(); }
  bool end_array() { return Add(Close().values); }

  bool end_object() {
    auto [keys, values] = Close();
    Json::object_t object;
    object.reserve(keys.size());
    absl::flat_hash_map<absl::string_view, Json*> places;
    for (size_t i = 0; i < keys.size(); ++i) {
      Json*& place = places[keys[i]];
      if (place == nullptr) place = &object.emplace_back(keys[i], nullptr).second;
      *place = std::move(values[i]);  // As in Python, the last of a repeated key wins.
    }
    return Add(std::move(object));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) {
    error_ = SyntaxError(source_, error);
    return false;
  }
  // NOLINTEND(readability-identifier-naming)

 private:
  static constexpr size_t kValueBytes = 3 * sizeof(Json);  // In a list that is doubling.
  static constexpr size_t kAllocationBytes = 80;
  static constexpr size_t kMemberBytes = 160;

  struct Container {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool Add(Json value) {
    gauge_.Grow(kValueBytes);
    open_.back().values.push_back(std::move(value));
    return true;
  }

  bool Open() {
    if (open_.size() > kMaxJsonDepth) {
      error_ = InvalidArgument(source_, " is nested more than ", kMaxJsonDepth, " deep");
      return false;
    }
    gauge_.Grow(kAllocationBytes);
    open_.emplace_back();
    return true;
  }

  Container Close() {
    Container innermost = std::move(open_.back());
    open_.pop_back();
    return innermost;
  }

  const absl::string_view source_;
  MemoryGauge& gauge_;
  std::vector<Container> open_ = std::vector<Container>(1);  // The first receives the whole value.
  absl::Status error_;
};

}  // namespace

absl::StatusOr<Json> ParseJson(absl::string_view text, absl::string_view source) {
  try {
    return Json::parse(text.begin(), text.end());
  } catch (const Json::exception& error) {
    return SyntaxError(source, error);
  }
}

absl::StatusOr<Json> ParseClientJson(absl::string_view text, absl::string_view source,
                                     const MemoryCheck& check) {
  MemoryGauge gauge(check);
  BoundedBuilder builder(source, gauge);
  try {
    gauge.Grow(4 * text.size());  // The lexer holds a token twice, in buffers that double.
    Json::sax_parse(text.begin(), text.end(), &builder);
  } catch (const MemoryGauge::Refusal& refusal) {
    return refusal.status;
  }
  return builder.Take();
}

absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  ASSIGN_OR_RETURN(Json value, ParseJson(text, path.string()));
  if (!value.is_object()) return InvalidArgument(path.string(), " must hold a JSON object");
  return value;
}

const Json& Member(const Json& object, const char* key) {
  static const Json* const kNull = new Json();
  const auto found = object.find(key);
  return found == object.end() ? *kNull : *found;
}

std::string ToJsonLine(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace lockstep
