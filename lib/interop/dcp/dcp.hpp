// The folders of torch.distributed.checkpoint. A pickle, `.metadata`, says where each item lies in
// the `.distcp` files. An item is a piece of a tensor or any other value, written by torch.save.
#pragma once

#include "interop/foreign.hpp"
#include "interop/import/slab_cache.hpp"
#include "interop/zip/zip.hpp"

#include <variant>

namespace dscheckpoint::interop::dcp {

inline constexpr std::string_view data_extension = ".distcp";
bool is_metadata_name(std::string_view name); // ranks that save without collectives write one each

struct Item {
  std::string file;
  std::uint64_t offset = 0;
  std::uint64_t size_bytes = 0;
  bool transformed = false; // by an extension, such as compression
  Box box;                  // of a tensor's piece
};

struct Entry {
  std::string name;
  std::vector<std::variant<std::string, std::uint64_t>> path; // keys and positions in the state
  bool is_tensor = false;
  std::optional<DType> dtype; // none if the format lacks it
  Shape shape;
  std::vector<Item> items;
};

// Adds the entries of one metadata file to those of others, by name.
void parse_metadata(std::string_view source, const Poll& poll, std::vector<Entry>& entries);
// Throws ErrorKind::incomplete if the folder has no metadata, which is written last.
std::vector<Entry> read_metadata(aio::Context& context, const aio::Path& folder,
                                 const std::function<Region(const aio::Path&)>& open_file);

// The entries of an item's zip, with their offsets in the file. None if it is stored in another
// way. Throws if it is damaged, or is not the piece that the metadata describes.
std::optional<std::vector<zip::Entry>> find_zip(const Region& file, const Entry& entry,
                                                const Item& item);
// Throws ErrorKind::damaged if it is missing.
aio::FileStatus data_status(aio::Context& context, const aio::Path& path);

void check(aio::Context& context, const aio::Path& folder, ForeignReport& report);
// Whole tensors, and the state that they were saved from.
Contents open(OpenFiles& files, const aio::Path& folder, const Unknown& unknown);

} // namespace dscheckpoint::interop::dcp
