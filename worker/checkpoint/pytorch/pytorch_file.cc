#include "worker/checkpoint/pytorch/pytorch_file.h"

#include <algorithm>
#include <string>

#include <absl/strings/match.h>

#include "worker/base/quote.h"
#include "worker/base/status.h"
#include "worker/checkpoint/pytorch/little_endian.h"
#include "worker/checkpoint/pytorch/pickle.h"
#include "worker/checkpoint/pytorch/state_dict.h"
#include "worker/checkpoint/pytorch/zip.h"

namespace lockstep {
namespace pytorch {
namespace {

absl::StatusOr<std::string> ReadMember(const BinaryFile& file, const ZipDirectory& zip,
                                       absl::string_view name) {
  ASSIGN_OR_RETURN(const Interval place, zip.Locate(name));
  return file.ReadUpTo(place.begin, std::min<uint64_t>(place.size(), kMaxPickleBytes));
}

// The pickle is the member data.pkl, and each storage is data/KEY.
absl::StatusOr<TensorFile::Tensors> ParseZip(const BinaryFile& file) {
  ASSIGN_OR_RETURN(const ZipDirectory zip, ZipDirectory::Read(file));
  if (zip.Has("byteorder")) {
    ASSIGN_OR_RETURN(const std::string order, ReadMember(file, zip, "byteorder"));
    if (order != "little") {
      return absl::UnimplementedError(absl::StrCat("its byte order is ", Quoted(order)));
    }
  }
  ASSIGN_OR_RETURN(std::string pickle, ReadMember(file, zip, "data.pkl"));
  PickleReader reader(std::move(pickle), IsStateDictGlobal);
  ASSIGN_OR_RETURN(const Value* dict, reader.Read());

  StoragePlaces places;
  for (const Value* id : reader.persistent_ids()) {
    ASSIGN_OR_RETURN(const Storage storage, ParseStorage(*id));
    if (places.contains(storage.key)) continue;
    ASSIGN_OR_RETURN(places[storage.key], zip.Locate(absl::StrCat("data/", storage.key)));
  }
  return ParseStateDict(*dict, places, file.size());
}

// After the pickles come the storages in the order of `keys`, each behind its number of elements.
// Only the pickle says how large an element is.
absl::StatusOr<StoragePlaces> LocateLegacyStorages(const BinaryFile& file,
                                                   const PickleReader& reader, const Value& keys) {
  absl::flat_hash_map<absl::string_view, Storage> storages;
  for (const Value* id : reader.persistent_ids()) {
    ASSIGN_OR_RETURN(const Storage storage, ParseStorage(*id));
    storages.emplace(storage.key, storage);
  }
  StoragePlaces places;
  int64_t offset = reader.offset();
  for (const Value* key : keys.items) {
    const auto node = storages.extract(key->text);
    if (!node) return InvalidArgument("storage ", Quoted(key->text), " is unused or listed twice");
    const Storage& storage = node.mapped();
    const int64_t begin = offset + sizeof(int64_t);
    if (storage.num_bytes > file.size() - begin) {
      return InvalidArgument("it is truncated at ", file.size(), " bytes, inside storage ",
                             Quoted(storage.key));
    }
    ASSIGN_OR_RETURN(const std::string count, file.ReadUpTo(offset, sizeof(int64_t)));
    if (std::cmp_not_equal(LittleEndian(count), storage.num_elements)) {
      return InvalidArgument("storage ", Quoted(storage.key), " has ", LittleEndian(count),
                             " elements, but the pickle says ", storage.num_elements);
    }
    offset = begin + storage.num_bytes;
    places[storage.key] = {begin, offset};
  }
  return places;
}

// Five pickles: a magic number, a version, facts about the machine that do not affect what it
// wrote, the state dict, and the keys of the storages.
absl::StatusOr<TensorFile::Tensors> ParseLegacy(const BinaryFile& file) {
  constexpr absl::string_view kMagicNumber = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
  constexpr int64_t kVersion = 1001;
  ASSIGN_OR_RETURN(std::string pickles, file.ReadUpTo(0, kMaxPickleBytes));
  PickleReader reader(std::move(pickles), IsStateDictGlobal);
  ASSIGN_OR_RETURN(const Value* magic_number, reader.Read());
  if (magic_number->text != kMagicNumber) {
    return absl::UnimplementedError("it is a pickle that torch.save did not write");
  }
  ASSIGN_OR_RETURN(const Value* version, reader.Read());
  if (version->integer != kVersion) return InvalidArgument("its version is not ", kVersion);
  RETURN_IF_ERROR(reader.Read().status());
  ASSIGN_OR_RETURN(const Value* dict, reader.Read());
  ASSIGN_OR_RETURN(const Value* keys, reader.Read());
  ASSIGN_OR_RETURN(const StoragePlaces places, LocateLegacyStorages(file, reader, *keys));
  return ParseStateDict(*dict, places, file.size());
}

absl::StatusOr<TensorFile::Tensors> Parse(const BinaryFile& file) {
  constexpr absl::string_view kPickleSignature = "\x80";
  ASSIGN_OR_RETURN(const std::string start, file.ReadUpTo(0, kZipSignature.size()));
  if (absl::StartsWith(kZipSignature, start)) return ParseZip(file);
  if (absl::StartsWith(start, kPickleSignature)) return ParseLegacy(file);
  return InvalidArgument("it is neither a zip nor a pickle");
}

}  // namespace
}  // namespace pytorch

absl::StatusOr<PytorchFile> PytorchFile::Open(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(BinaryFile file, BinaryFile::Open(path));
  absl::StatusOr<Tensors> tensors = pytorch::Parse(file);
  if (tensors.ok()) return PytorchFile(std::move(file), *std::move(tensors));
  const absl::Status& status = tensors.status();
  if (absl::IsInvalidArgument(status)) {
    return InvalidArgument(path.string(), " is not a valid PyTorch file: ", status.message(),
                           "; download or copy it again");
  }
  if (absl::IsUnimplemented(status)) {
    return absl::UnimplementedError(
        absl::StrCat(path.string(), " is not a plain state dict: ", status.message(),
                     "; if you trust it, load it in PyTorch and save its tensors as safetensors"));
  }
  return status;
}

}  // namespace lockstep
