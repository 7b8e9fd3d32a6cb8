BEGIN TRANSACTION;
CREATE TABLE image_digests (tag TEXT, digest TEXT, seen_at DOUBLE NOT NULL, PRIMARY KEY (tag, digest));
CREATE TABLE records (term TEXT NOT NULL UNIQUE, record TEXT NOT NULL);
INSERT INTO "records" VALUES('72d6a41b73110b482f9397789d7611b6','{"original":{"uuid":"zzzzz-dz642-ztqsv6yfk6h1455","attempt":null,"locked_at":1000.0,"finished_at":1000.0,"result":{"outcome":"exited","exit_code":0,"message":"","node_fault":false,"runtime_s":null,"stdout_bytes":0,"stderr_bytes":0,"collected":[{"path":"out","url":"/nonexistent/project/out","files":1,"size_bytes":1,"listing":[],"version":"70a7f9364fdc864c3928b7328bde5a81","is_directory":true,"instead_of":null}],"peak_ram_bytes":null,"cpu_s":null,"image_digest":null,"steps":[],"inactive":false},"input_versions":[],"on_trust":[]},"manifests":{"70a7f9364fdc864c3928b7328bde5a81":{"":"directory","a":"1-2-3-4"}}}');
INSERT INTO "records" VALUES('fa5ac80d9bf64b4b7face3faa3f7b7bc','{"uuid":"zzzzz-dz642-ztqsv6yfk6h1455","digests":{"the command":"8c40756eef6225c4fc73ebf7143fbe78","the output ''out''":"3ab09a4300d7c057a7b13c4c3dfe20b7"}}');
INSERT INTO "records" VALUES('00c47bbd1322a8c888ef47e38f07a031','{"uuid":"zzzzz-dz642-ztqsv6yfk6h1455","digests":{"the command":"8c40756eef6225c4fc73ebf7143fbe78","the output ''out''":"3ab09a4300d7c057a7b13c4c3dfe20b7"}}');
INSERT INTO "records" VALUES('028f2ed5990e50515ab92a1de4363d14','{"uuid":"zzzzz-dz642-ztqsv6yfk6h1455","digests":{"the command":"8c40756eef6225c4fc73ebf7143fbe78","the output ''out''":"3ab09a4300d7c057a7b13c4c3dfe20b7"}}');
COMMIT;
