#include "interop/import/convert.hpp"

#include "base/failure.hpp"
#include "interop/import/usable_weights.hpp"
#include "interop/numpy/npy.hpp"
#include "interop/safetensors/shard_set.hpp"
#include "interop/torch/torch_state.hpp"

#include <algorithm>
#include <set>

namespace dscheckpoint::interop {
namespace {

constexpr const char* attach_advice = "To store the file as it is, save the folder that holds it";

// Runs `work`, which converts the file `path`, and names that file and a way out in its errors.
void converting(const aio::Path& path, const std::function<void()>& work) {
  amending([&] { parsing(path, download_advice, work); },
           [](Fault& fault) {
             if (fault.kind != ErrorKind::usage) return;
             fault.operation = "convert";
             if (fault.advice.empty()) fault.advice = attach_advice;
           });
}

void with_archive(aio::Context& context, const aio::Path& path, const Region& file,
                  ForeignKind kind, const std::function<void(Archive&)>& work) {
  std::vector<zip::Entry> entries = zip::read_directory(file);
  const bool has_crcs = kind != ForeignKind::torch || torch::has_crcs(entries);
  if (!has_crcs) {
    context.warn(text("{} was saved without CRCs, so its bytes cannot be checked", to_utf8(path)));
  }
  const auto archive = std::make_shared<Archive>(context, path, file, std::move(entries), has_crcs);
  work(*archive);
  archive->confirm_unused();
}

void with_torch_file(aio::Context& context, StateBuilder& out, const aio::Path& path,
                     const Region& file, ForeignKind kind, const std::string& prefix,
                     const std::function<void(torch::StateWriter&&)>& work) {
  if (kind == ForeignKind::torch_legacy) {
    return work({out, torch::open_legacy(file, pickle::max_bytes, out.poll), prefix});
  }
  with_archive(context, path, file, kind, [&](Archive& archive) {
    work({out, torch::open_zipped(archive, out.poll), prefix});
  });
}

std::string write_array(StateBuilder& out, const Region& file, const std::string& wanted) {
  const numpy::Header header = numpy::read_header(file);
  const std::uint64_t end = header.data_offset + header.data_bytes;
  if (!header.type.has_objects && end < file.size_bytes) {
    const std::uint64_t count = numpy::check_arrays(file);
    if (count > 1) refuse("it holds {} arrays, one after another", count);
  }
  const auto view = ArrayView::dense(header.type.item_bytes, header.shape, header.fortran_order);
  std::string name =
      out.add_array(wanted, header.type, view, file.part(header.data_offset, header.data_bytes));
  out.write_array_node(name, header.type, view);
  return name;
}

// As np.load does, this gives the bytes of an entry that is no array.
void write_npz_entry(StateBuilder& out, Archive& archive, std::size_t index,
                     const std::string& prefix) {
  std::string_view key = archive.entries()[index].name;
  if (!is_utf8(key)) refuse("its name is not UTF-8");
  if (key.ends_with(numpy::array_extension)) key.remove_suffix(numpy::array_extension.size());
  const Region entry = archive.region(index);
  const std::string wanted = state::child_name(prefix, key);
  out.tree.string(key);
  if (entry.read_text(0, numpy::magic.size()) == numpy::magic) {
    return archive.note_tensor(index, write_array(out, entry, wanted));
  }
  const std::string name = out.add_tensor(wanted, DType::u8, {entry.size_bytes}, entry);
  out.tree.text_node("blob", name);
  archive.note_tensor(index, name);
}

void write_npz(StateBuilder& out, Archive& archive, const std::string& prefix) {
  out.tree.begin_items("dict");
  for (std::size_t index = 0; index < archive.entries().size(); ++index) {
    try {
      zip::about_entry(archive.entries()[index],
                       [&] { write_npz_entry(out, archive, index, prefix); });
    } catch (const Error& error) {
      // A flipped bit in a header can pass for any other fault.
      if (error.kind() == ErrorKind::usage) archive.confirm(index);
      throw;
    }
  }
  out.tree.end_items();
}

// One dictionary from all shards. Where several hold a key, the index decides, or else the first.
void write_set(aio::Context& context, StateBuilder& out, const Conversion& set,
               const std::string& prefix) {
  std::set<std::string> taken;
  ShardContents keys;
  out.tree.begin_items("dict");
  for (const auto& shard : set.shards) {
    const aio::Path& path = shard.second->path();
    const auto takes = [&](std::string_view key) {
      keys[shard.first].emplace_back(key);
      const auto listed = set.weights.find(std::string(key));
      return (listed == set.weights.end() || listed->second == shard.first) &&
             taken.emplace(key).second;
    };
    const bool is_legacy = recognise_foreign(context, path) == ForeignKind::torch_legacy;
    converting(path, [&] {
      with_torch_file(context, out, path, whole_file(shard.second),
                      is_legacy ? ForeignKind::torch_legacy : ForeignKind::torch, prefix,
                      [&](torch::StateWriter&& writer) { writer.write_root_items(takes); });
    });
  }
  out.tree.end_items();
  parsing(set.file->path(), index_advice, [&] {
    for (const auto& [tensor, shard] : set.weights) {
      if (!taken.contains(tensor)) {
        malformed("the index puts tensor {} in {}, where it is missing", quote(tensor),
                  quote(shard));
      }
    }
  });
  const Surplus surplus = find_surplus(set.weights, keys);
  const std::string index = to_utf8(set.file->path());
  for (const Duplicates& duplicates : surplus.duplicates) {
    context.warn(text("{}: {}; it is left out", index, duplicates_text(duplicates)));
  }
  for (const auto& [shard, tensors] : surplus.unlisted) {
    context.warn(text("{}: {}", index, unlisted_text(shard, tensors)));
  }
}

void write_conversion(aio::Context& context, StateBuilder& out, const Conversion& conversion,
                      const std::string& prefix) {
  if (conversion.kind == ForeignKind::sharded_set)
    return write_set(context, out, conversion, prefix);
  convert_file(context, out, conversion.file->path(), whole_file(conversion.file), conversion.kind,
               prefix);
}

std::string without_extension(const Conversion& conversion) {
  const std::string& name = conversion.name;
  const std::size_t dot =
      conversion.kind == ForeignKind::sharded_set ? name.rfind(".bin.index.") : name.rfind('.');
  const std::size_t base = name.rfind('/') + 1;
  return dot != std::string::npos && dot > base ? name.substr(0, dot) : name;
}

void write_dictionary(aio::Context& context, StateBuilder& out,
                      const std::vector<Conversion>& conversions, const Contents& contents,
                      bool in_group) {
  const auto write_key = [&](std::string_view key) {
    in_group ? out.tree.key(key) : out.tree.string(key);
  };
  out.marks_repeats = !in_group;
  std::map<std::string, std::size_t> uses;
  out.tree.begin_node("dict");
  in_group ? out.tree.begin_union() : out.tree.begin_array();
  for (const TensorData& tensor : contents.tensors) {
    write_key(tensor.name);
    out.tree.text_node("tensor", tensor.name);
    ++uses[tensor.name];
  }
  for (const Conversion& conversion : conversions) {
    for (const std::string& key : std::set{conversion.name, without_extension(conversion)}) {
      ++uses[key];
    }
  }
  for (const Conversion& conversion : conversions) {
    const std::string stem = without_extension(conversion);
    const std::string& key = uses[stem] == 1 ? stem : conversion.name;
    if (!is_utf8(key)) refuse("the path {} is not UTF-8; rename it", quote(key));
    if (std::ranges::find(contents.tensors, key, &TensorData::name) != contents.tensors.end()) {
      refuse("a tensor and a file would both be named {}; rename the file", quote(key));
    }
    write_key(key);
    write_conversion(context, out, conversion, key);
  }
  in_group ? out.tree.end_union() : out.tree.end_array();
  out.tree.end_node();
}

} // namespace

void convert_file(aio::Context& context, StateBuilder& out, const aio::Path& path,
                  const Region& file, ForeignKind kind, const std::string& prefix) {
  converting(path, [&] {
    if (kind == ForeignKind::npy) return static_cast<void>(write_array(out, file, prefix));
    if (kind == ForeignKind::npz) {
      return with_archive(context, path, file, kind,
                          [&](Archive& archive) { write_npz(out, archive, prefix); });
    }
    with_torch_file(context, out, path, file, kind, prefix,
                    [](torch::StateWriter&& writer) { writer.write_root(); });
  });
}

void convert_sources(OpenFiles& files, const std::vector<Conversion>& conversions,
                     Contents& contents, const Unknown& unknown, bool in_group) {
  // A rank lists even plain tensors: another may convert a file, and a state has all or none.
  if (conversions.empty() && (!in_group || contents.tensors.empty())) return;
  build_state(files, contents, unknown, [&](StateBuilder& out) {
    conversions.size() == 1 && contents.tensors.empty() && !in_group
        ? write_conversion(files.context(), out, conversions.front(), "")
        : write_dictionary(files.context(), out, conversions, contents, in_group);
  });
}

void build_state(OpenFiles& files, Contents& contents, const Unknown& unknown,
                 const std::function<void(StateBuilder&)>& write) {
  aio::Context& context = files.context();
  StateBuilder out(contents,
                   {.most_slabs = context.staffing(UINT32_MAX, 0).workers + std::size_t{1},
                    .poll = [&files] { files.poll(); }});
  out.unknown = unknown;
  write(out);
  out.finish();
  if (unknown.policy != Unknown::inspected) refuse_placeholders(contents);
  if (const std::string warning = out.opaque_warning(); !warning.empty() && !unknown.is_quiet)
    context.warn(warning);
}

} // namespace dscheckpoint::interop
