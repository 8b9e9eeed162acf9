# A Google Cloud workflow. One machine that can't be deleted does not save the others.
main:
  params: [args]
  steps:
    - begin:
        assign:
          - failed: []
    - each_zone:
        for:
          value: zone
          in: ${args.zones}
          steps:
            - first_page:
                assign:
                  - url: '${"https://compute.googleapis.com/compute/v1/projects/" + args.project + "/zones/" + zone + "/instances"}'
                  - query:
                      filter: "labels.burstlane-installation:*"
                      fields: nextPageToken,items(name,labels)
                      maxResults: 100
            - list_page:
                call: http.get
                args:
                  url: ${url}
                  query: ${query}
                  auth: {type: OAuth2}
                result: page
            - each_instance:
                for:
                  value: instance
                  in: ${default(map.get(page.body, "items"), [])}
                  steps:
                    - reap_one:
                        try:
                          call: reap
                          args:
                            url: ${url + "/" + instance.name}
                            labels: ${instance.labels}
                        except:
                          as: error
                          steps:
                            - note_failure:
                                assign:
                                  - failed: ${list.concat(failed, instance.name)}
            - next_page:
                switch:
                  - condition: ${"nextPageToken" in page.body}
                    assign:
                      - query.pageToken: ${page.body.nextPageToken}
                    next: list_page
    - report:
        switch:
          - condition: ${len(failed) > 0}
            raise: '${"Could not delete " + json.encode_to_string(failed)}'

reap:
  params: [url, labels]
  steps:
    - only_ours:
        switch:
          - condition: ${not("burstlane-node" in labels and "burstlane-pool" in labels)}
            return: false
    # With its label removed or mangled, a machine has no lease.
    - read_lease:
        assign:
          - lease: ${default(map.get(labels, "burstlane-lease-end"), "0")}
          - lease_end: ${int(if(text.match_regex(lease, "^[0-9]{1,12}$"), lease, "0"))}
    # By then a healthy node has powered off, and a renewal has reached its label.
    - still_paid_for:
        switch:
          - condition: ${sys.now() < lease_end + 120}
            return: false
    - delete:
        call: http.delete
        args:
          url: ${url}
          auth: {type: OAuth2}
