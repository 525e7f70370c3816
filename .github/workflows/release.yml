# For a tag such as v0.2.0, this drafts a release with an archive for each back end. If the variable
# IMAGE names a repository of images, with its registry, it also pushes the three images there.
name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: write
env:
  GH_TOKEN: ${{ github.token }}
  GH_REPO: ${{ github.repository }}
  TAG: ${{ github.ref_name }}
jobs:
  draft:
    runs-on: ubuntu-24.04
    steps:
      - run: gh release create "$TAG" --draft --verify-tag --notes "See CHANGELOG.md."
  build:
    needs: draft
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        target: [cpu, cuda, rocm]
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Free the disk for the toolkit's image
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/hostedtoolcache
      - name: Build the image
        run: |
          docker build --target "$TARGET" --tag tessera .
          docker run --rm tessera devices
      - name: Attach its program and libraries as an archive
        run: |
          name=tessera-${TAG#v}-linux-x86_64-$TARGET
          docker cp "$(docker create tessera):/opt/tessera" "$name"
          tar -czf "$name.tar.gz" "$name"
          sha256sum "$name.tar.gz" >"$name.sha256"
          gh release upload "$TAG" "$name.tar.gz" "$name.sha256" --clobber
      - name: Push the image
        if: vars.IMAGE != ''
        env:
          IMAGE: ${{ vars.IMAGE }}
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_TOKEN: ${{ secrets.REGISTRY_TOKEN }}
        run: |
          docker login "${IMAGE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_TOKEN"
          docker tag tessera "$IMAGE:${TAG#v}-$TARGET"
          docker push "$IMAGE:${TAG#v}-$TARGET"
