#include "compiler/job/container.h"

#include "compiler/job/shell.h"
#include "schema/phases.h"
#include "support/error.h"

namespace mplan {
namespace {

// Only the job knows where its paths lead: they hold variables and links, and its arguments name more.
constexpr std::string_view kMountFunctions = R"sh(
folders=("$PWD")
mounts=("$PWD:$PWD" "$plan:$plan")
made=()

# Whether one of job.container_mounts holds the path, which then means nothing outside the container.
is_given() {
  local mount inside=$1
  [[ $inside == /* ]] || inside=$PWD/$inside
  inside=$(realpath -ms -- "$inside")
  for mount in ${given[@]+"${given[@]}"}; do
    mount=${mount#*:}
    mount=${mount%%:*}
    if [[ $inside/ == "${mount%/}"/* ]]; then return 0; fi
  done
  return 1
}

# Gives a folder, or the folder of a file, its own path in the container. Links on the way get their targets.
expose() {
  local path=$1 inside folder rest name target
  [[ $path == /* ]] || path=$PWD/$path
  if [[ ! -e $path ]] || is_given "$path"; then return 0; fi
  inside=$(realpath -ms -- "$path")
  for folder in "${folders[@]}"; do
    [[ $inside/ == "$folder"/* ]] || continue
    rest=${inside#"$folder"}
    while [[ -n $rest ]]; do
      rest=${rest#/}
      name=${rest%%/*}
      rest=${rest#"$name"}
      if [[ -L $folder/$name ]]; then
        target=$(readlink -- "$folder/$name")
        [[ $target == /* ]] || target=$folder/$target
        expose "$target$rest"
        return
      fi
      folder+=/$name
    done
    return 0
  done
  if [[ ! -d $path && -n ${inside%/*} ]]; then
    expose "${path%/*}"
    expose "$inside"
  elif [[ $inside != / ]]; then
    target=$(realpath -- "$path")
    if [[ $target$inside == *[,:]* ]]; then
      echo "a container cannot mount $path, because of a comma or a colon in it; use another folder" >&2
      exit 1
    fi
    folders+=("$inside")
    mounts+=("$target:$inside")
  fi
}

# Hugging Face's cache keeps a model's files as links.
reads_weights() {
  local file
  expose "$1"
  for file in "$1"/*; do
    if [[ -L $file ]]; then expose "$file"; fi
  done
}

reads_dataset() {
  local prefix=$1
  if [[ $prefix == *.bin || $prefix == *.idx ]]; then prefix=${prefix%.*}; fi
  expose "$prefix.bin"
  expose "$prefix.idx"
}

writes() {
  if [[ -z $1 ]] || is_given "$1"; then return 0; fi
  if ! mkdir -p -- "$1"; then
    echo "the run writes to $1, which cannot be made for its container; choose another folder," \
      "or give that path one of job.container_mounts" >&2
    exit 1
  fi
  made+=("$1")
  expose "$1"
}

)sh";

constexpr std::string_view kFinishMounts = R"sh(writes "${DMI_CAPTURE_DIR:-}"
writes "${DMI_SPOOL_DIR:-}"
option=
for word; do
  if [[ $word == --*=* ]]; then option=${word%%=*} word=${word#*=}; fi
  case $option in
    --capture-dir | --dmi-spool-dir | --dump-tensors) writes "$word" ;;
    --metrics | --trace | --calibrate) expose "$(dirname -- "$word")" ;;
  esac
  option=$word
done
# mrun does without its cache where that cannot be written.
cache=${MPLAN_CACHE:-${XDG_CACHE_HOME:-${HOME:-}/.cache}/mplan}
if [[ -n ${MPLAN_CACHE:-${XDG_CACHE_HOME:-${HOME:-}}} ]] && ! is_given "$cache" && mkdir -p -- "$cache" 2>/dev/null; then
  export MPLAN_CACHE=$cache
  writes "$cache"
fi
# The given ones come last, so that they can cover the others.
mounts+=(${given[@]+"${given[@]}"})
mount_list=$(IFS=, && printf %s "${mounts[*]}")
)sh";

constexpr std::string_view kExposeInfiniband = R"sh(
# Where Enroot restricts /dev, only this brings InfiniBand in. On a node without it, "all" would fail.
if [[ -z ${MELLANOX_VISIBLE_DEVICES:-} ]]; then
  export MELLANOX_VISIBLE_DEVICES=none
  if ls -d /dev/infiniband/rdma_cm /sys/bus/pci/drivers/mlx?_core/*/infiniband_verbs &>/dev/null; then
    MELLANOX_VISIBLE_DEVICES=all
  fi
fi
)sh";

void RequireNoComma(const std::string& path) {
  if (path.find(',') != std::string::npos)
    throw Error("a container cannot mount `{}`, because of its comma", path);
}

std::string GivenMounts(const pb::Job& job) {
  std::vector<std::string> words;
  for (const std::string& mount : job.container_mounts()) {
    RequireNoComma(mount);
    const std::string word = ShellPath(mount);
    words.push_back(mount.find(':') == std::string::npos ? word + ":" + word : word);
  }
  return fmt::format("\n# What the container mounts.\ngiven=({})", fmt::join(words, " "));
}

// A variable that is not set out here may be the image's. If it is not, mrun says so.
std::string Call(std::string_view function, const std::string& path) {
  if (path.empty()) return "";
  std::string line;
  for (const std::string& name : PathVariables(path)) line += fmt::format("[[ -z ${{{}:-}} ]] || ", name);
  return fmt::format("{}{} {}\n", line, function, ShellPath(path));
}

}  // namespace

bool HasContainer(const pb::Job& job) {
  return job.container_runtime() == "pyxis" || job.container_runtime() == "apptainer";
}

std::string PrepareContainer(const pb::Plan& plan, const ScriptOptions& options) {
  if (!HasContainer(plan.job())) return "";
  const std::string copy = options.plan.path;
  RequireNoComma(copy);
  if (copy.find(':') != std::string::npos)
    throw Error("a container cannot mount `{}`, because of its colon", copy);

  const pb::Checkpointing& saves = plan.checkpointing();
  std::string text = GivenMounts(plan.job()) + std::string(kMountFunctions);
  for (const std::string& folder : {saves.dir(), plan.logging().tensorboard_dir(), plan.data().cache_dir(),
                                    plan.capture().dir(), plan.capture().spool_dir()})
    text += Call("writes", folder);
  for (const std::string& weights : {saves.init_from(), saves.branch_from()})
    text += Call("reads_weights", weights);
  for (const std::string& dataset : DatasetPaths(plan)) text += Call("reads_dataset", dataset);
  text += kFinishMounts;
  // Apptainer shows the node's /dev as it is.
  if (plan.job().container_runtime() == "pyxis") text += kExposeInfiniband;
  return text;
}

std::vector<std::string> EnterContainer(const pb::Job& job, const ScriptOptions& options) {
  if (job.container_runtime() == "pyxis") {
    // What is written to the image is deleted with the container, so it had better fail. Apptainer's does
    // anyway.
    return {"--container-image=" + ShellPath(job.container_image()), "--container-readonly",
            R"(--container-mounts="$mount_list")", R"(--container-workdir="$PWD")"};
  }
  if (job.container_runtime() != "apptainer") return {};
  return {
      fmt::format(R"(apptainer exec{} --pwd "$PWD" --bind "$mount_list")", options.no_gpus ? "" : " --nv"),
      ShellPath(job.container_image())};
}

}  // namespace mplan
