// The parsers of other programs' files, and the conversion behind them.
#include "base/numbers.hpp"
#include "checkpoint/write/manifest_builder.hpp"
#include "checkpoint/write/sources.hpp"
#include "format/box.hpp"
#include "format/state/edit.hpp"
#include "format/state/plain_values.hpp"
#include "fuzz/foreign_seeds.hpp"
#include "fuzz/target.hpp"
#include "interop/check/file_check.hpp"
#include "interop/dcp/dcp.hpp"
#include "interop/gguf/gguf.hpp"
#include "interop/import/convert.hpp"
#include "interop/orbax/ocdbt.hpp"
#include "interop/orbax/zarr.hpp"
#include "interop/torch/state_pickler.hpp"
#include "interop/torch/torch_file.hpp"
#include "support/foreign_files.hpp"

#include <algorithm>

namespace dscheckpoint::fuzz {
namespace {

using interop::ForeignKind;
using interop::Region;

// A stored state tree may be any JSON.
void fuzz_state_tree(std::string_view input) {
  const std::string source(input);
  if (!state::is_tree(source)) return;
  aio::Context context({});
  checkpoint::Derivation derivation{.state = source};
  const auto nothing = std::make_shared<checkpoint::Recipe>(1, checkpoint::Term{DType::f32});
  derivation.tensors.push_back({"t", DType::f32, {0, 2}, nothing});
  const auto matches = [](std::string_view name) { return name.size() % 2 == 1; };
  for (const auto& edited :
       {state::keep_values(source, matches), state::drop_values(source, matches)}) {
    ensure(!edited || state::is_tree(*edited), "an edited tree is a tree");
  }
  torch::PickleSource shared(context, derivation);
  const torch::Pickled file = torch::StatePickler(shared, shared.tree.root()).run();
  ensure(file.pickle.ends_with('.'), "a pickle ends with STOP");
  state::strip_prefix(source, "a.");
}

constexpr const char* state_tree_seed =
    R"({"python":{"dict":["a",{"ordered_dict":[1,{"tensor":"t","strides":[1,1]},"b",[-1,0.5]]},)"
    R"("c",{"object":{"tuple":[{"int":"-0x20"},{"bytes":"YQ=="}]},"class":"collections.deque"},)"
    R"("d",{"array":"t"},"e",{"per_rank":{"union":{"0":[]}},"size":1}]},)"
    R"("shared":{"union":{"k":[["dict",1],["dict",3]]}}})";

void convert_and_read(std::string file, ForeignKind kind) {
  aio::Context context({});
  Contents contents;
  interop::StateBuilder out(contents);
  out.unknown = file.size() % 4 == 3 ? interop::Unknown::refused : interop::Unknown::opaque;
  interop::convert_file(context, out, "input", Region::holding(std::move(file)), kind, "");
  out.finish();
  surely([&] { return state::plain_values(contents.state); });
  const checkpoint::ManifestBuilder catalog(contents);
  std::size_t budget = 8;
  for (const TensorData& tensor : contents.tensors) {
    const std::uint64_t size = tensor.data.size_bytes();
    ensure(size == byte_size(tensor.dtype, tensor.shape), "a tensor has the size of its shape");
    if (size > (1 << 16) || budget == 0) continue;
    --budget;
    std::vector<std::byte> whole(size);
    std::vector<std::byte> end(size - size / 3);
    tensor.data.read(size / 3, end);
    tensor.data.read(0, whole);
    ensure(std::ranges::equal(end, std::span(whole).subspan(size / 3)),
           "the bytes do not depend on where a read starts");
  }
  checkpoint::check_sources_unchanged(context, contents);
}

// What a check does with a pickle.
void fuzz_pickle(std::string_view input) {
  pickle::Graph graph;
  const pickle::Parsed parsed = pickle::parse(input, graph);
  ensure(parsed.size_bytes <= input.size() && input[parsed.size_bytes - 1] == '.',
         "a pickle ends with STOP");
  for (const torch::StorageUse& use : torch::survey(*parsed.root)) {
    ensure(is_utf8(use.name), "a tensor's name can be printed");
  }
}

// The input is a pickle, which is sealed into an archive with three storages.
void fuzz_torch_file(std::string_view input) {
  const std::string storage = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+/";
  convert_and_read(
      testing::torch_file(std::string(input), {{"0", storage}, {"1", storage}, {"2", storage}}),
      ForeignKind::torch);
}

void fuzz_legacy_torch(std::string_view input) {
  for (const interop::TensorSpan& span :
       interop::legacy_layout(Region::holding(std::string(input)), [] {})) {
    ensure(span.range.offset + span.range.size_bytes <= input.size(), "a tensor lies in the file");
  }
  convert_and_read(std::string(input), ForeignKind::torch_legacy);
}

// The input is the three members, each after its size.
void fuzz_legacy_tar(std::string_view input) {
  std::string archive;
  for (const std::string name : {"sys_info", "storages", "tensors", "pickle"}) {
    const std::size_t size = name == "sys_info" ? 0 : take_number(input, 2);
    const std::string_view content = input.substr(0, size);
    input.remove_prefix(content.size());
    archive += text("{:*<124}{:011o}{:*<122}{:*<255}", name + '\0', content.size(), "", "ustar");
    archive += content;
    archive.resize(round_up(archive.size(), 512));
  }
  fuzz_legacy_torch(archive);
}

void fuzz_gguf(std::string_view input) {
  std::uint64_t end = 0;
  for (const auto& tensor :
       interop::gguf::read_header(Region::holding(std::string(input)), [] {}).tensors) {
    ensure(tensor.offset >= end && tensor.size_bytes == byte_size(tensor.dtype, tensor.shape),
           "a tensor has a place of its own");
    end = tensor.offset + tensor.size_bytes;
  }
  ensure(end <= input.size(), "a tensor lies in the file");
}

void fuzz_dcp_metadata(std::string_view input) {
  std::vector<interop::dcp::Entry> entries;
  interop::dcp::parse_metadata(
      input, [] {}, entries);
  for (const interop::dcp::Entry& entry : entries) {
    ensure(!entry.path.empty() && (entry.is_tensor || entry.items.size() == 1),
           "a value has a place");
    for (const interop::dcp::Item& item : entry.items) {
      surely([&] { format::check_box(item.box, entry.shape); });
      ensure(!item.file.starts_with('/') && !item.file.starts_with("../"),
             "a file lies in the folder");
    }
  }
}

// The input is the bodies of a manifest and of nodes, each after its size. They get right CRCs, and
// an offset picks a node.
void fuzz_ocdbt(std::string_view input) {
  std::vector<Region> parts;
  do {
    const std::size_t size = take_number(input, 2);
    const std::string_view body = input.substr(0, size);
    input.remove_prefix(body.size());
    std::string node = parts.empty() ? "\x0c\xdb\x3a\x2a" : "\x0c\xdb\x20\xde";
    const auto add = [&](auto number) {
      node.append(reinterpret_cast<const char*>(&number), sizeof number);
    };
    add(std::uint64_t{body.size() + 16});
    node += body;
    add(interop::orbax::crc32c(node));
    parts.push_back(Region::holding(node));
  } while (!input.empty());
  interop::orbax::walk_ocdbt(
      parts.front(),
      [&](auto&, std::uint64_t offset, auto) { return parts[(offset + 1) % parts.size()]; },
      [](const std::string& /*key*/, const auto& value) {
        static_cast<void>(value().read_text(0, 64));
      });
}

// The input is a line of JSON, and a chunk.
void fuzz_zarr(std::string_view input) {
  const std::string_view description = input.substr(0, input.find('\n'));
  interop::read_python_json(Region::holding(std::string(description)));
  input.remove_prefix(std::min(input.size(), description.size() + 1));
  check_chunk(interop::orbax::parse_zarr(description), Region::holding(std::string(input)));
}

void fuzz_zip(std::string_view input) {
  const Region file = Region::holding(std::string(input));
  surely([&] { return interop::recognise_foreign(file, "model.pt"); });
  convert_and_read(std::string(input), ForeignKind::npz);
}

void fuzz_npy(std::string_view input) {
  numpy::check_arrays(Region::holding(std::string(input)));
  convert_and_read(std::string(input), ForeignKind::npy);
}

} // namespace

std::vector<FuzzTarget> foreign_targets() {
  const std::vector pickles{from_hex_text(tensors_pickle), from_hex_text(arrays_pickle)};
  const std::string zarr_array =
      R"({"zarr_format":2,"shape":[4],"chunks":[2],"compressor":{"id":"zstd"}})"
      "\n";
  std::string turned = numpy::encode_header("'>c8'", {2, 3}) + std::string(48, 'x');
  turned.replace(turned.find("False"), 5, "True ");
  const std::string records =
      numpy::encode_header(R"([(('t', '\u00e9'), '<U1', (2,)), ('b', [('c', '<M8[5s]')])])", {1}) +
      std::string(16, 'x');
  return {{"state_edits", fuzz_state_tree, {state_tree_seed}},
          {"pickle", fuzz_pickle, pickles},
          {"torch_file", fuzz_torch_file, pickles},
          {"legacy_torch", fuzz_legacy_torch, {from_hex_text(legacy_torch_file)}},
          {"legacy_tar", fuzz_legacy_tar, {from_hex_text(legacy_tar_members)}},
          {"gguf", fuzz_gguf, {from_hex_text(gguf_file)}},
          {"dcp_metadata", fuzz_dcp_metadata, {from_hex_text(dcp_metadata)}},
          {"ocdbt", fuzz_ocdbt, {from_hex_text(ocdbt_leaf)}},
          {"zarr",
           fuzz_zarr,
           {zarr_array + from_hex_text("28b52ffd2001090000"
                                       "61")}},
          {"zip",
           fuzz_zip,
           {from_hex_text(deflated_npz), testing::zip_file({{"a.npy", turned}, {"b", "c"}})}},
          {"npy", fuzz_npy, {turned, records}}};
}

} // namespace dscheckpoint::fuzz
